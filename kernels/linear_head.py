"""The logits, and the first δ of the backward pass. Its twin is ops.bank_ends.linear_head."""

import triton
import triton.language as tl
from torch import Tensor

from ..ops.activations import Activation
from ..ops.bank_ends import Projection
from .activations import activate_tile, activation_args
from .by_image import load_images
from .launching import block_size, group_ptr, grouped, launch, wait_for_previous_kernel

_BLOCK_ELEMENTS = 2048


@triton.jit
def linear_head_kernel(
    weight: tl.tuple,
    bias: tl.tuple,
    embedding: tl.tuple,
    labels: tl.tuple,
    logits: tl.tuple,
    delta: tl.tuple,
    slope: tl.tensor,
    saved: tl.tuple,
    keep: tl.tuple,
    keep_scale: tl.tuple,
    IMAGES: tl.constexpr,
    FEATURES: tl.constexpr,
    BATCH: tl.constexpr,
    CHANNELS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    wait_for_previous_kernel()
    group = tl.program_id(1)
    images = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    if embedding is not None:
        label = tl.load(group_ptr(labels, group) + images % BATCH)
        embedding_ptr = group_ptr(embedding, group) + label[:, None] * CHANNELS
    acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for start in range(0, FEATURES, BLOCK_N):
        features = start + tl.arange(0, BLOCK_N)
        x, offsets, mask = load_images(group_ptr(saved, group), images, features, IMAGES, FEATURES, BATCH, CHANNELS)
        w = tl.load(group_ptr(weight, group) + features[None, :], mask=(features < FEATURES)[None, :], other=0.0)
        w = tl.broadcast_to(w.to(tl.float32), [BLOCK_M, BLOCK_N])
        if embedding is not None:
            w += tl.load(embedding_ptr + (features % CHANNELS)[None, :]).to(tl.float32)
        acc += w * x
        grad = activate_tile(w, group, offsets, mask, slope, saved, keep, keep_scale)
        tl.store(group_ptr(delta, group) + offsets, grad, mask=mask)
    logit = tl.sum(acc, 1) + tl.load(group_ptr(bias, group))
    tl.store(group_ptr(logits, group) + images, logit, mask=images < IMAGES)


def linear_head(
    weight: Tensor, bias: Tensor, last: Activation, logits: Tensor, delta: Tensor, projection: Projection | None = None
) -> None:
    images, features = logits[0].numel(), weight[0].numel()
    embedding, labels = projection or (None, None)
    block_n = block_size(features, 64, 1024)
    block_m = _BLOCK_ELEMENTS // block_n
    launch(linear_head_kernel, (triton.cdiv(images, block_m), len(delta)), delta)(
        weight=grouped(weight),
        bias=grouped(bias),
        embedding=grouped(embedding),
        labels=grouped(labels),
        logits=grouped(logits),
        delta=grouped(delta),
        **activation_args(last),
        IMAGES=images,
        FEATURES=features,
        BATCH=delta.shape[4],
        CHANNELS=delta.shape[5],
        BLOCK_M=block_m,
        BLOCK_N=block_n,
    )
