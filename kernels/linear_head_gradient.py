"""The gradients of the discriminators' linear layer. Its twin is ops.bank_ends.linear_head_gradient."""

import triton
import triton.language as tl
from torch import Tensor

from .by_image import load_images
from .launching import group_ptr, grouped, launch, wait_for_previous_kernel

_BLOCK = 64


@triton.jit
def linear_head_wgrad_kernel(
    activations: tl.tuple,
    scale: tl.tuple,
    bias_scale: tl.tuple,
    weight_out: tl.tuple,
    bias_out: tl.tuple,
    IMAGES: tl.constexpr,
    FEATURES: tl.constexpr,
    BATCH: tl.constexpr,
    CHANNELS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    wait_for_previous_kernel()
    group = tl.program_id(1)
    features = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    map_ptr = group_ptr(activations, group)
    acc = tl.zeros([BLOCK, BLOCK], tl.float32)
    bias_acc = tl.zeros([BLOCK], tl.float32)
    for start in range(0, IMAGES, BLOCK):
        images = start + tl.arange(0, BLOCK)
        x, _offsets, _mask = load_images(map_ptr, images, features, IMAGES, FEATURES, BATCH, CHANNELS)
        acc += x * tl.load(group_ptr(scale, group) + images, mask=images < IMAGES, other=0.0)[:, None]
        bias_acc += tl.load(group_ptr(bias_scale, group) + images, mask=images < IMAGES, other=0.0)
    tl.store(group_ptr(weight_out, group) + features, tl.sum(acc, 0), mask=features < FEATURES)
    tl.store(group_ptr(bias_out, group), tl.sum(bias_acc), mask=tl.program_id(0) == 0)


def linear_head_gradient(
    activations: Tensor, scale: Tensor, bias_scale: Tensor, weight_out: Tensor, bias_out: Tensor
) -> None:
    features = weight_out[0].numel()
    launch(linear_head_wgrad_kernel, (triton.cdiv(features, _BLOCK), len(scale)), scale)(
        activations=grouped(activations),
        scale=grouped(scale),
        bias_scale=grouped(bias_scale),
        weight_out=grouped(weight_out),
        bias_out=grouped(bias_out),
        IMAGES=scale[0].numel(),
        FEATURES=features,
        BATCH=activations.shape[4],
        CHANNELS=activations.shape[5],
        BLOCK=_BLOCK,
    )
