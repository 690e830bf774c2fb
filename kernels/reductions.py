"""Sums over a kernel's programs. Each program stores a partial sum, and those are added in a fixed order.

Float atomics would make runs differ. `sum_partials` adds by a second launch, which costs under 2 µs and is as parallel
as the sum is wide. A few thousand numbers are left to the last program that finishes, which saves that launch.
"""

from weakref import WeakKeyDictionary

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launching import block_size, group_ptr, grouped, launch, wait_for_previous_kernel

_BLOCK_ELEMENTS = 2048
_COUNTERS: WeakKeyDictionary[torch.UntypedStorage, dict[tuple[int, int], Tensor]] = WeakKeyDictionary()


def new_partials(like: Tensor, *shape: int) -> Tensor:
    """Room for partial sums, on the device of `like`."""
    return like.new_empty(shape, dtype=torch.float32)


@triton.jit
def _sum_block(
    partials: tl.tuple,
    out: tl.tuple,
    block: tl.tensor,
    SPLITS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    group = tl.program_id(1)
    columns = block * BLOCK_N + tl.arange(0, BLOCK_N)
    acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for start in range(0, SPLITS, BLOCK_M):
        rows = start + tl.arange(0, BLOCK_M)
        offsets = rows[:, None] * WIDTH + columns[None, :]
        mask = (rows < SPLITS)[:, None] & (columns < WIDTH)[None, :]
        acc += tl.load(group_ptr(partials, group) + offsets, mask=mask, other=0.0)
    tl.store(group_ptr(out, group) + columns, tl.sum(acc, 0), mask=columns < WIDTH)


@triton.jit
def sum_partials_kernel(
    partials: tl.tuple,
    out: tl.tuple,
    bias_partials: tl.tuple,
    bias_out: tl.tuple,
    SPLITS: tl.constexpr,
    WIDTH: tl.constexpr,
    BIAS_WIDTH: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    wait_for_previous_kernel()
    BLOCKS: tl.constexpr = (WIDTH + BLOCK_N - 1) // BLOCK_N
    block = tl.program_id(0)
    if block < BLOCKS:
        _sum_block(partials, out, block, SPLITS, WIDTH, BLOCK_M, BLOCK_N)
    elif bias_out is not None:
        _sum_block(bias_partials, bias_out, block - BLOCKS, SPLITS, BIAS_WIDTH, BLOCK_M, BLOCK_N)


def sum_partials(
    partials: Tensor, out: Tensor, bias_partials: Tensor | None = None, bias_out: Tensor | None = None
) -> None:
    """Add `partials` [G, splits, width] into `out` [G, ...]. A second such pair shares the launch."""
    groups, splits, width = partials.shape
    bias_width = 0 if bias_partials is None else bias_partials.shape[2]
    # A narrow result has many splits, so its programs take few columns and many rows at a time.
    block_n = 256 if width > 4096 else block_size(width, 1, 32)
    grid = triton.cdiv(width, block_n) + triton.cdiv(bias_width, block_n), groups
    launch(sum_partials_kernel, grid, out)(
        partials=grouped(partials),
        out=grouped(out),
        bias_partials=grouped(bias_partials),
        bias_out=grouped(bias_out),
        SPLITS=splits,
        WIDTH=width,
        BIAS_WIDTH=bias_width,
        BLOCK_M=_BLOCK_ELEMENTS // block_n,
        BLOCK_N=block_n,
    )


def counters_for(out: Tensor, count: int = 1) -> Tensor:
    """int32 counters, which every launch leaves at 0. They belong to an output, so runs side by side share none."""
    known = _COUNTERS.setdefault(out.untyped_storage(), {})
    key = int(out.storage_offset()), count
    if key not in known:
        known[key] = out.new_zeros(count, dtype=torch.int32)
    return known[key]


@triton.jit
def is_last_program(counter: tl.tensor, programs: tl.tensor) -> tl.tensor:
    """True in the last program to get here, which then sees what all of them have stored."""
    tl.debug_barrier()  # One thread counts, and its release must cover the other threads' stores.
    last = tl.atomic_add(counter, 1, sem="acq_rel") == programs - 1
    tl.store(counter, 0, mask=last)
    return last


@triton.jit
def column_sums(partials: tl.tensor, columns: tl.tensor, COUNT: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """The sums of some columns of a matrix [COUNT, WIDTH]."""
    BLOCK_M: tl.constexpr = max(2048 // columns.shape[0], 1)
    acc = tl.zeros([BLOCK_M, columns.shape[0]], tl.float32)
    for start in tl.range(0, COUNT, BLOCK_M, loop_unroll_factor=2):
        rows = start + tl.arange(0, BLOCK_M)
        offsets = rows[:, None] * WIDTH + columns[None, :]
        mask = (rows < COUNT)[:, None] & (columns < WIDTH)[None, :]
        # The load bypasses this multiprocessor's cache, which does not see the others' stores.
        acc += tl.load(partials + offsets, mask=mask, other=0.0, cache_modifier=".cg")
    return tl.sum(acc, 0)
