"""Sums over the programs of one launch. Each stores its part, and the last to arrive adds the parts in a fixed order.

Float atomics would make runs differ, and a second launch costs more than this.
"""

from weakref import WeakKeyDictionary

import torch
import triton
import triton.language as tl
from torch import Tensor

_TALLIES: WeakKeyDictionary[torch.UntypedStorage, dict[tuple[int, int], Tensor]] = WeakKeyDictionary()


def tallies_for(out: Tensor, count: int = 1) -> Tensor:
    """int32 counters, which every launch leaves at 0. They belong to an output, so runs side by side share none."""
    known, key = _TALLIES.setdefault(out.untyped_storage(), {}), (int(out.storage_offset()), count)
    if key not in known:
        known[key] = out.new_zeros(count, dtype=torch.int32)
    return known[key]


def new_parts(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape, dtype=torch.float32)


@triton.jit
def arrives_last(tally: tl.tensor, programs: tl.tensor) -> tl.tensor:
    """True in one of the programs, which then sees what all of them have stored."""
    tl.debug_barrier()  # one thread counts, and its release must cover the other threads' stores
    last = tl.atomic_add(tally, 1, sem="acq_rel") == programs - 1
    tl.store(tally, 0, last)
    return last


@triton.jit
def total_of(parts: tl.tensor, columns: tl.tensor, COUNT: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """Some column sums of a matrix [COUNT, WIDTH]."""
    AT_ONCE: tl.constexpr = max(2048 // columns.shape[0], 1)
    totals = tl.zeros([AT_ONCE, columns.shape[0]], tl.float32)
    for first in tl.range(0, COUNT, AT_ONCE, loop_unroll_factor=2):
        rows = first + tl.arange(0, AT_ONCE)
        inside = (rows < COUNT)[:, None] & (columns < WIDTH)[None, :]
        # Past this multiprocessor's cache, which does not see the others' stores.
        totals += tl.load(parts + rows[:, None] * WIDTH + columns[None, :], inside, 0.0, cache_modifier=".cg")
    return tl.sum(totals, 0)
