"""Sums over a kernel's programs. Each program stores a partial sum, and those are added in a fixed order.

Float atomics would make runs differ.
"""

from weakref import WeakKeyDictionary

import torch
import triton
import triton.language as tl
from torch import Tensor

_COUNTERS: WeakKeyDictionary[torch.UntypedStorage, dict[tuple[int, int], Tensor]] = WeakKeyDictionary()


def new_partials(like: Tensor, *shape: int) -> Tensor:
    """Room for partial sums, on the device of `like`."""
    return like.new_empty(shape, dtype=torch.float32)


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
