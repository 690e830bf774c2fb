"""Which tile a product gets: of a few that fit the GPU, the one that a small cost model rates fastest.

bench/fit_tiles.py fits the model's weights to timings, and scores its choices.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from .launching import block_size
from .tiles import Product, Tile, cdiv


class Gpu(NamedTuple):
    """What the rule knows of a GPU."""

    multiprocessors: int
    shared_bytes: int  # the most that one program may have
    capability: int  # such as 90


class Work(NamedTuple):
    """What a launch's time is made of. The first two terms add up over all programs of the busiest multiprocessor.

    The next three are one warp's work in each wave, since the programs that run at once hide each other's waits.
    """

    loads: float  # elements of both operands
    loop_steps: float  # of all warps
    multiplications: float
    narrow_loads: float  # elements of a map with too few channels for 16-byte loads
    scalings: float  # elements that pass through registers to be scaled
    partials: float  # elements that the second launch adds
    splits: float  # the length of each such sum


H100 = Gpu(multiprocessors=132, shared_bytes=227 * 1024, capability=90)
NANOSECONDS = Work(
    loads=0.0129,
    loop_steps=12.1,
    multiplications=0.00116,
    narrow_loads=0.212,
    scalings=0.193,
    partials=0.00241,
    splits=7.37,
)
_CLOSE = 1.2  # The model cannot be trusted to rank tiles whose costs are within this ratio.
_REGISTERS = 65536  # of a multiprocessor
_OTHER_REGISTERS = 64  # roughly what a thread needs beside its share of the accumulator
_RESERVED_BYTES = 1024  # of shared memory, for each program


def gpu_of(like: Tensor) -> Gpu:
    """The GPU that holds a tensor, or else the current one. Triton's interpreter stands in for an H100."""
    if triton.knobs.runtime.interpret:
        return H100
    return _gpu_at(triton.runtime.driver.active, like.device)


@cache
def _gpu_at(driver: Any, device: torch.device) -> Gpu:
    index = device.index if device.type == "cuda" else driver.get_current_device()
    properties = driver.utils.get_device_properties(index)
    major, minor = driver.get_device_capability(index)
    return Gpu(properties["multiprocessor_count"], properties["max_shared_mem"], 10 * major + minor)


def choose_tile(product: Product, like: Tensor, given: Sequence[int] | None = None) -> Tile:
    """The `given` tile, which may be a list from JSON, or else the rule's for the GPU of `like`."""
    return ranked_tiles(product, gpu_of(like))[0] if given is None else Tile._make(given)


@cache
def ranked_tiles(product: Product, gpu: Gpu, nanoseconds: Work = NANOSECONDS) -> list[Tile]:
    """The tiles that the rule considers, the best first."""
    tiles = _wgrad_tiles(product, gpu) if product.kind == "wgrad" else _map_tiles(product, gpu)
    return sorted(_usable(tiles, product, gpu), key=lambda tile: _cost(product, tile, gpu, nanoseconds))


def _cost(product: Product, tile: Tile, gpu: Gpu, nanoseconds: Work = NANOSECONDS) -> float:
    return sum(amount * cost for amount, cost in zip(work_of(product, tile, gpu), nanoseconds, strict=True))


def work_of(product: Product, tile: Tile, gpu: Gpu) -> Work:
    """The cost model's terms for one launch."""
    (grid_x, grid_y, groups), steps = product.schedule(tile)
    m, n, k = tile.block_m, tile.block_n, tile.block_k
    programs = cdiv(grid_x * grid_y * groups, gpu.multiprocessors)
    buffers = min(tile.num_stages, steps) * _stage_bytes(product, tile)
    by_memory = (gpu.shared_bytes + _RESERVED_BYTES) // (buffers + _RESERVED_BYTES)
    by_registers = _REGISTERS // (m * n + _OTHER_REGISTERS * 32 * tile.num_warps)
    waves = cdiv(programs, max(min(by_memory, by_registers), 1))
    per_warp = waves * steps * k / tile.num_warps

    wgrad = product.kind == "wgrad"
    narrow = product.kind != "transpose" and product.narrow
    splits = grid_y if wgrad else 1
    outputs = groups * 16 * product.shape.hi_channels * product.shape.lo_channels
    return Work(
        loads=programs * steps * (m + n) * k,
        loop_steps=programs * steps * tile.num_warps,
        multiplications=per_warp * m * n,
        narrow_loads=per_warp * (n if wgrad else m) * narrow,
        scalings=per_warp * m * product.scaled,
        partials=splits * outputs * (splits > 1),
        splits=splits,
    )


def _map_tiles(product: Product, gpu: Gpu) -> list[Tile]:
    """For a convolution or a transpose. wgmma takes 64 rows and 16 columns at least."""
    shape = product.shape
    transposes = product.kind == "transpose"
    if product.float32:  # Exact float32 has no tensor cores, and keeps its operands in registers.
        all_phases = transposes and shape.hi_channels <= 16
        return [Tile(64, block_size(product.sizes(all_phases)[1], 16, 32), 16, all_phases=all_phases)]

    # Narrow tiles are only for a map too small to fill the GPU with wide ones.
    rows_each = shape.rows * product.groups / gpu.multiprocessors
    widths = [128] if rows_each > 128 else [128, 64] if rows_each > 32 else [128, 64, 32]
    in_channels = shape.lo_channels if transposes else shape.hi_channels
    forms = [False] * (shape.hi_channels > 16) + [True] * (shape.hi_channels <= 64) if transposes else [False]
    tiles = []
    for all_phases in forms:
        _, n, k = product.sizes(all_phases)
        block_k, stages = block_size(k, 16, 64), 3
        # On a large map with few channels, it pays to leave shared memory for more programs at once.
        if rows_each > 128 and in_channels == 32:
            block_k, stages = 32, 4
        elif rows_each > 128 and n <= 16:
            stages = 2
        for block_n in (block_size(n, 16, width) for width in widths):
            for block_m in (64, 128):
                tiles.append(Tile(block_m, block_n, block_k, _warps(block_m, block_n, gpu), stages, all_phases))
    return tiles


def _strip_tiles(product: Product, gpu: Gpu) -> list[Tile]:
    """A strip loads one row more than it makes, so strips are as long as they can be while they fill the GPU."""
    shape = product.shape
    if shape.hi_channels > 4 or shape.lo_channels > 128:  # The whole weight must fit in one tile.
        return []
    tile = Tile(64, 16, block_size(2 * shape.lo_channels, 16, 256), strip=shape.height + 1)
    (tiles_m, _, groups), _ = product.schedule(tile)
    strips = cdiv(4 * gpu.multiprocessors, tiles_m * groups)
    return [tile._replace(strip=max(cdiv(tile.strip, strips), 3))]


def _wgrad_tiles(product: Product, gpu: Gpu) -> list[Tile]:
    m, n, _ = product.sizes()
    if product.float32:
        return [Tile(block_size(m, 16, 32), block_size(n, 16, 64), 16, programs=2 * gpu.multiprocessors)]
    tiles = []
    for block_m in (block_size(m, 16, 128), 64):
        for block_n in (block_size(n, 16, width) for width in (64, 128, 2 * max(block_m, 64))):
            warps = _warps(block_m, block_n, gpu)
            for block_k in (64, 128) if block_n == 16 else (64,):
                for multiple in (1, 2, 4, 8, 16) if n <= 64 else (1, 2, 3, 4):
                    tiles.append(Tile(block_m, block_n, block_k, warps, programs=multiple * gpu.multiprocessors))
    return tiles


def _warps(block_m: int, block_n: int, gpu: Gpu) -> int:
    """The fewest whose registers hold the tile. Hopper's wgmma needs none for the operands."""
    return 4 if block_m * block_n <= (128 * 128 if gpu.capability == 90 else 64 * 64) else 8


def _stage_bytes(product: Product, tile: Tile) -> int:
    """Each stage of the pipeline holds both operands in shared memory."""
    return (tile.block_m + tile.block_n) * tile.block_k * (4 if product.float32 else 2)


def _usable(tiles: list[Tile], product: Product, gpu: Gpu) -> list[Tile]:
    """Those that fit in shared memory, less any that make the same launch as an earlier one."""
    by_launch: dict[object, Tile] = {}
    for tile in tiles:
        if tile.num_stages * _stage_bytes(product, tile) + _RESERVED_BYTES <= gpu.shared_bytes:
            by_launch.setdefault((tile._replace(programs=0), product.schedule(tile)), tile)
    return list(by_launch.values())


def tiles_to_time(product_of: Callable[..., Product], *args: Any) -> list[Tile]:
    """What the plan times beside the rule's choice: close rivals, and any other form of the kernel."""
    product, gpu = product_of(*args), gpu_of(args[0])
    best, *runners_up = ranked_tiles(product, gpu)[:3]
    tiles = [tile for tile in runners_up if _cost(product, tile, gpu) <= _CLOSE * _cost(product, best, gpu)]
    if product.kind != "wgrad" and best.block_m == 128 and best.block_n <= 32:  # A thin tile has room for more rows.
        tiles += _usable([best._replace(block_m=256)], product, gpu)
    if product.to_image and not product.float32:
        tiles += _usable(_strip_tiles(product, gpu), product, gpu)
    if product.scaled and not product.float32:
        plain = ranked_tiles(product._replace(scaled=False, bias=False), gpu)[0]
        if product.narrow:  # Its patches pass through registers anyway.
            block_n = block_size(product.sizes()[1] + product.bias, 16, 128)
            tiles.append(plain._replace(block_n=block_n, block_k=64, scales_patches=True))
        else:
            tiles.append(plain._replace(prescales=True))
    return tiles


def tiles_to_tune(product_of: Callable[..., Product], *args: Any) -> list[Tile]:
    """What tuning tries for a call: the rule's best tiles, and the very best also with other pipelines and warps."""
    product, gpu = product_of(*args), gpu_of(args[0])
    tiles = ranked_tiles(product, gpu)[:12]
    for tile in tiles[:3]:
        pipelines = [(16, 2), (32, 3)] if product.float32 else [(32, 4), (64, 2), (64, 3), (64, 4), (128, 3)]
        for block_k, stages in pipelines:
            if block_k <= block_size(product.sizes()[2], 16, 128):
                tiles.append(tile._replace(block_k=block_k, num_stages=stages))
        if tile.block_m >= 128:
            tiles.append(tile._replace(num_warps=8))
    return _usable(tiles, product, gpu)


def matmul_tile(m: int, n: int, k: int, like: Tensor) -> Tile:
    """For a plain product [m, k] × [k, n] of a few microseconds: the largest tile that still fills the GPU."""
    if like.dtype == torch.float32:
        return Tile(64, block_size(n, 16, 32), 16)
    multiprocessors = gpu_of(like).multiprocessors
    block_n, block_k = block_size(n, 16, 128), block_size(k, 16, 64)
    if cdiv(m, 128) * cdiv(n, block_n) >= 2 * multiprocessors:
        return Tile(128, block_n, block_k, num_warps=8 if block_n == 128 else 4)
    if cdiv(m, 64) * cdiv(n, block_n) >= multiprocessors:
        return Tile(64, block_n, block_k)
    return Tile(64, min(block_n, 64), block_k)
