"""Another form of the transposed convolution that ends in an image, which the plan times against the tiled one.

With so few output channels, loading is all of the cost. Here a program keeps the whole weight and walks down a strip
of the map. Each row serves two rows of corners, so a pixel is loaded twice, where `transpose_tile` loads it four times.
"""

import triton
import triton.language as tl
from torch import Tensor

from .launching import dense, group_ptr, grouped, launch, wait_for_previous_kernel
from .products import corner_outputs
from .scalar_math import tanh
from .tiles import Product, Tile


@triton.jit
def transpose_strips_kernel(
    lo_res: tl.tuple,
    weight: tl.tuple,
    out: tl.tuple,
    tanh_bias: tl.tensor,
    SHAPE: tl.constexpr,
    STRIP: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    wait_for_previous_kernel()
    C: tl.constexpr = SHAPE.hi_channels
    K: tl.constexpr = SHAPE.lo_channels
    LINE: tl.constexpr = SHAPE.width * SHAPE.batch * K  # the elements of one row of the map
    group = tl.program_id(2)
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)  # number (block, corner x, image)
    image = rows % SHAPE.batch
    x = rows // SHAPE.batch % (SHAPE.width + 1)
    block = rows // (SHAPE.batch * (SHAPE.width + 1))
    columns = tl.arange(0, BLOCK_N)
    channels, phase = columns % C, columns // C
    terms = tl.arange(0, BLOCK_K)
    dx, in_channel = terms // K, terms % K

    tap_offsets = (16 * in_channel + 2 * dx) * C
    phase_offsets = (phase // 2 * 4 + phase % 2) * C + channels
    filters = group_ptr(weight, group) + (tap_offsets[:, None] + phase_offsets[None, :])
    weight_mask = (dx < 2)[:, None] & (phase < 4)[None, :]
    for_this_row = tl.load(filters, mask=weight_mask, other=0.0)
    for_next_row = tl.load(filters + 8 * C, mask=weight_mask, other=0.0)
    if tanh_bias is not None:
        biases = tl.load(tanh_bias + channels)[None, :]

    corner_offsets = block * (SHAPE.height * LINE) + (x * SHAPE.batch + image) * K
    term_offsets = in_channel - dx * (SHAPE.batch * K)
    top_row = group_ptr(lo_res, group) + (corner_offsets[:, None] + term_offsets[None, :])
    in_x = x[:, None] - dx[None, :]
    in_mask = (in_x >= 0) & (in_x < SHAPE.width) & (block < SHAPE.blocks)[:, None] & (dx < 2)[None, :]

    carried = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for turn in range(STRIP + 1):  # The first turn only fills `carried`, from the row above the strip.
        y = tl.program_id(1) * STRIP + turn - 1
        pixels = tl.load(top_row + y * LINE, mask=in_mask & (y >= 0) & (y < SHAPE.height), other=0.0)
        acc = tl.dot(pixels, for_this_row, input_precision="ieee") + carried
        carried = tl.dot(pixels, for_next_row, input_precision="ieee")
        if tanh_bias is not None:
            acc = tanh(acc + biases)
        offsets, mask = corner_outputs(block, tl.zeros_like(x) + y, x, image, channels, phase, SHAPE)
        tl.store(group_ptr(out, group) + offsets, acc, mask=mask & (turn > 0))


def transpose_strips(
    product: Product, tile: Tile, lo_res: Tensor, weight: Tensor, out: Tensor, tanh_bias: Tensor | None = None
) -> None:
    """Double the resolution. Given a bias [C], add it and apply tanh."""
    grid, _ = product.schedule(tile)
    launch(transpose_strips_kernel, grid, out)(
        lo_res=grouped(lo_res),
        weight=grouped(weight),
        out=grouped(out),
        tanh_bias=None if tanh_bias is None else dense(tanh_bias),
        SHAPE=product.shape,
        STRIP=tile.strip,
        **tile.launch_args,
    )
