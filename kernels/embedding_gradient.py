"""The gradient of the discriminators' class embeddings. Its twin is ops.bank_ends.embedding_gradient."""

import triton
import triton.language as tl
from torch import Tensor

from .launching import block_size, group_ptr, grouped, launch, wait_for_previous_kernel
from .reductions import new_partials

_BLOCK_PIXELS, _BLOCK_CLASSES, _BLOCK_IMAGES = 16, 16, 32


@triton.jit
def pool_images_kernel(
    activations: tl.tuple,
    scale: tl.tuple,
    pooled: tl.tuple,
    BLOCKS: tl.constexpr,
    PIXELS: tl.constexpr,
    BATCH: tl.constexpr,
    CHANNELS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """The j-th image of every block has the j-th label, so they are summed too."""
    wait_for_previous_kernel()
    image, group = tl.program_id(0), tl.program_id(2)
    channels = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for start in range(0, BLOCKS * PIXELS, BLOCK_M):
        rows = start + tl.arange(0, BLOCK_M)[:, None]
        has_row = rows < BLOCKS * PIXELS
        offsets = (rows * BATCH + image) * CHANNELS + channels[None, :]
        x = tl.load(group_ptr(activations, group) + offsets, mask=has_row & (channels < CHANNELS)[None, :], other=0.0)
        factor = tl.load(group_ptr(scale, group) + rows // PIXELS * BATCH + image, mask=has_row, other=0.0)
        acc += x.to(tl.float32) * factor
    tl.store(group_ptr(pooled, group) + image * CHANNELS + channels, tl.sum(acc, 0), mask=channels < CHANNELS)


@triton.jit
def sum_by_class_kernel(
    pooled: tl.tuple,
    labels: tl.tuple,
    out: tl.tuple,
    CLASSES: tl.constexpr,
    BATCH: tl.constexpr,
    CHANNELS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """A product with the one-hot labels, which unlike a scatter adds in a fixed order."""
    wait_for_previous_kernel()
    group = tl.program_id(2)
    classes = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    channels = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for start in range(0, BATCH, BLOCK_K):
        images = start + tl.arange(0, BLOCK_K)
        label = tl.load(group_ptr(labels, group) + images, mask=images < BATCH, other=-1)
        mask = (images < BATCH)[:, None] & (channels < CHANNELS)
        x = tl.load(group_ptr(pooled, group) + images[:, None] * CHANNELS + channels, mask=mask, other=0.0)
        acc = tl.dot((classes == label[None, :]).to(tl.float32), x, acc, input_precision="ieee")
    mask = (classes < CLASSES) & (channels < CHANNELS)
    tl.store(group_ptr(out, group) + classes * CHANNELS + channels, acc, mask=mask)


def embedding_gradient(activations: Tensor, scale: Tensor, labels: Tensor, out: Tensor) -> None:
    groups, blocks, height, width, batch, channels = activations.shape
    classes, block_n = out.shape[1], block_size(channels, 16, 64)
    pooled = grouped(new_partials(out, groups, batch, channels))
    launch(pool_images_kernel, (batch, triton.cdiv(channels, block_n), groups), out)(
        activations=grouped(activations),
        scale=grouped(scale),
        pooled=pooled,
        BLOCKS=blocks,
        PIXELS=height * width,
        BATCH=batch,
        CHANNELS=channels,
        BLOCK_M=_BLOCK_PIXELS,
        BLOCK_N=block_n,
    )
    launch(sum_by_class_kernel, (triton.cdiv(classes, _BLOCK_CLASSES), triton.cdiv(channels, block_n), groups), out)(
        pooled=pooled,
        labels=grouped(labels),
        out=grouped(out),
        CLASSES=classes,
        BATCH=batch,
        CHANNELS=channels,
        BLOCK_M=_BLOCK_CLASSES,
        BLOCK_N=block_n,
        BLOCK_K=_BLOCK_IMAGES,
    )
