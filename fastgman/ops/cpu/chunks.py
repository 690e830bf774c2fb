"""How the twins divide their work among library calls."""

from collections.abc import Iterator
from functools import cache
from itertools import product
from math import ceil

import numpy as np
from torch import Tensor

Chunk = tuple[slice, slice]  # groups, blocks
ALL = slice(None), slice(None)

# Elements of a map in one call on a CPU. The library's output is then still in the cache for the epilogue, and small
# enough that the allocator reuses it: fresh pages for whole maps cost a fifth of the step.
_CHUNK_ELEMENTS = 2**22
# Groups up to this size share a call. For larger ones, interleaving their channels costs more than the calls it saves.
_GROUPED_ELEMENTS = 2**18


def chunks(hi_res: Tensor, lo_res: Tensor, looped: bool) -> Iterator[Chunk]:
    """Cover a pair of maps [G, S, ...]. A GPU takes them in one grouped call, unless each group is `looped` over."""
    groups, blocks = hi_res.shape[:2]
    group_step, block_step = groups, blocks
    if hi_res.device.type == "cpu":
        _keep_heap_pages()
        elements = max(hi_res.numel(), lo_res.numel()) // groups
        group_step = _CHUNK_ELEMENTS // elements if elements <= _GROUPED_ELEMENTS else 1
        block_step = ceil(blocks / ceil(elements / _CHUNK_ELEMENTS))
    if looped:
        group_step = 1
    for group, block in product(range(0, groups, group_step), range(0, blocks, block_step)):
        yield slice(group, group + group_step), slice(block, block + block_step)


def suits_patches(hi_res: Tensor, lo_res: Tensor) -> bool:
    """Small groups of one channel, which a CPU does two or three times as fast in one batched matrix product."""
    return hi_res.is_cpu and len(hi_res) > 1 and hi_res.shape[-1] == 1 and lo_res.numel() <= _CHUNK_ELEMENTS


@cache
def _keep_heap_pages() -> None:
    """glibc keeps freed memory up to twice the largest block, below 32 MiB, that the program has freed.

    With less than that it returns the chunks' temporaries to the system, and faults them in again for the next chunk.
    """
    np.empty(31 * 2**20, np.uint8)
