"""A map times each image's scale, plus another map. Its twin is ops.losses.scale_add."""

import triton
import triton.language as tl
from torch import Tensor

from .launching import group_ptr, grouped, launch, wait_for_previous_kernel

_BLOCK = 1024


@triton.jit
def scale_add_kernel(
    x: tl.tuple,
    scale: tl.tuple,
    addend: tl.tuple,
    COUNT: tl.constexpr,
    BATCH: tl.constexpr,
    CHANNELS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A block of images has `COUNT` elements."""
    wait_for_previous_kernel()
    block, group = tl.program_id(1), tl.program_id(2)
    within = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    offsets, mask = block * COUNT + within, within < COUNT
    factor = tl.load(group_ptr(scale, group) + block * BATCH + within // CHANNELS % BATCH)
    total = factor * tl.load(group_ptr(x, group) + offsets, mask=mask, other=0.0).to(tl.float32)
    total += tl.load(group_ptr(addend, group) + offsets, mask=mask, other=0.0).to(tl.float32)
    tl.store(group_ptr(x, group) + offsets, total, mask=mask)


def scale_add(x: Tensor, scale: Tensor, addend: Tensor) -> None:
    groups, blocks, _, _, batch, channels = x.shape
    count = x[0, 0].numel()
    launch(scale_add_kernel, (triton.cdiv(count, _BLOCK), blocks, groups), x)(
        x=grouped(x),
        scale=grouped(scale),
        addend=grouped(addend),
        COUNT=count,
        BATCH=batch,
        CHANNELS=channels,
        BLOCK=_BLOCK,
    )
