"""How the twins divide their work among library calls."""

from collections.abc import Iterator
from functools import cache
from itertools import product
from math import ceil

import numpy as np
from torch import Tensor

Tile = tuple[slice, slice]  # groups, images

# Elements of a map in one call on a CPU. The library's output is then still in the cache for the epilogue, and
# small enough that the allocator reuses it: fresh pages for whole maps cost a fifth of the step.
_TILE_ELEMENTS = 2**20
# The library repacks the weights in every call, so a call needs work in proportion to them.
_ELEMENTS_PER_WEIGHT = 2
# Groups up to this size share a call. For larger ones, interleaving their channels costs more than the calls it saves.
_GROUPED_ELEMENTS = 2**18


def tiles(fine: Tensor, weight: Tensor) -> Iterator[Tile]:
    """Cover a fine map [G, B, H, W, C] and its coarse partner. A GPU takes them in one grouped call."""
    groups, batch = fine.shape[:2]
    together, images = groups, batch
    if fine.device.type == "cpu":
        _keep_heap_pages()
        elements = max(fine[0].numel(), fine[0, ..., 0].numel() // 4 * weight.shape[1])  # of one group's larger map
        if elements > _GROUPED_ELEMENTS:
            calls = ceil(elements / max(_TILE_ELEMENTS, _ELEMENTS_PER_WEIGHT * weight[0].numel()))
            together, images = 1, ceil(batch / calls)
        else:
            together = _TILE_ELEMENTS // elements
    for group, image in product(range(0, groups, together), range(0, batch, images)):
        yield slice(group, group + together), slice(image, image + images)


@cache
def _keep_heap_pages() -> None:
    """glibc keeps freed memory up to twice the largest block, below 32 MiB, that the program has freed.

    With less than that it returns the tiles' temporaries to the system, and faults them in again for the next tile.
    """
    np.empty(31 * 2**20, np.uint8)
