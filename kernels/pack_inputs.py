"""Images of any layout into the discriminators' input. Its twin is ops.bank_ends.show."""

import triton
import triton.language as tl
from torch import Tensor

from .launching import group_ptr, grouped, launch, wait_for_previous_kernel

_BLOCK = 1024


@triton.jit
def image_offsets(
    strides: tl.tuple, rows: tl.tensor, channels: tl.tensor, SIDE: tl.constexpr, BATCH: tl.constexpr
) -> tl.tensor:
    """The offsets in images [·, B, C, H, W] of the rows (y, x, image) of one block of a map."""
    pixels = rows // BATCH
    return rows % BATCH * strides[1] + pixels // SIDE * strides[3] + pixels % SIDE * strides[4] + channels * strides[2]


def strides_of(images: Tensor) -> tuple[int, ...]:
    """A lone batch serves every group."""
    return images.stride(0) * (len(images) > 1), *images.stride()[1:]


@triton.jit
def pack_inputs_kernel(
    blocks: tl.tuple,
    strides: tl.tuple,
    out: tl.tuple,
    SIDE: tl.constexpr,
    BATCH: tl.constexpr,
    CHANNELS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    wait_for_previous_kernel()
    COUNT: tl.constexpr = SIDE * SIDE * BATCH * CHANNELS
    group, places = tl.program_id(1), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    for block in tl.static_range(len(blocks)):
        offsets = image_offsets(strides[block], places // CHANNELS, places % CHANNELS, SIDE, BATCH)
        pixels = tl.load(blocks[block] + group.to(tl.int64) * strides[block][0] + offsets, places < COUNT, 0.0)
        tl.store(group_ptr(out, group) + block * COUNT + places, pixels, places < COUNT)


def pack_inputs(blocks: tuple[Tensor, ...], out: Tensor) -> None:
    launch(pack_inputs_kernel, (triton.cdiv(out[0, 0].numel(), _BLOCK), len(out)), out)(
        blocks, tuple(map(strides_of, blocks)), grouped(out), *out.shape[3:], _BLOCK
    )
