"""The gradients of the discriminators' linear layer. Its twin is ops.bank_ends.read_out_gradient."""

import triton
import triton.language as tl
from torch import Tensor

from .by_image import load_images
from .launching import group_ptr, grouped, launch, wait_for_previous_kernel

_BLOCK = 64


@triton.jit
def linear_head_wgrad_kernel(
    activations: tl.tuple, scale: tl.tuple, s: tl.tuple, weight_out: tl.tuple, bias_out: tl.tuple,
    IMAGES: tl.constexpr, FEATURES: tl.constexpr, BATCH: tl.constexpr, CHANNELS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_previous_kernel()
    group, features = tl.program_id(1), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    products, sums = tl.zeros([BLOCK, BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    for first in range(0, IMAGES, BLOCK):
        images = first + tl.arange(0, BLOCK)
        x, _offsets, _inside = load_images(
            group_ptr(activations, group), images, features, IMAGES, FEATURES, BATCH, CHANNELS
        )
        products += x * tl.load(group_ptr(scale, group) + images, images < IMAGES, 0.0)[:, None]
        sums += tl.load(group_ptr(s, group) + images, images < IMAGES, 0.0)
    tl.store(group_ptr(weight_out, group) + features, tl.sum(products, 0), features < FEATURES)
    tl.store(group_ptr(bias_out, group), tl.sum(sums), tl.program_id(0) == 0)


def linear_head_gradient(activations: Tensor, scale: Tensor, s: Tensor, weight_out: Tensor, bias_out: Tensor) -> None:
    features = weight_out[0].numel()
    launch(linear_head_wgrad_kernel, (triton.cdiv(features, _BLOCK), len(s)), s)(
        *map(grouped, (activations, scale, s, weight_out, bias_out)),
        s[0].numel(),
        features,
        *activations.shape[4:],
        _BLOCK,
    )
