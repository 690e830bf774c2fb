"""Which tasks of a step must wait for which, from the bytes that they read and write."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
from torch import Tensor

_MOST_WORK = 1000  # of NumPy's exact search, after which it takes two views to overlap


class _Region:
    """The bytes of a strided view. It keeps its storage alive, so the allocator cannot hand that out again."""

    def __init__(self, tensor: Tensor) -> None:
        self.storage = tensor.untyped_storage()
        size = tensor.element_size()
        interface = {
            "version": 3,
            "data": (tensor.data_ptr(), True),
            "typestr": f"|V{size}",
            "shape": tuple(tensor.shape),
            "strides": tuple(size * stride for stride in tensor.stride()),
        }
        # The address may be a GPU's. NumPy only computes with it, and nothing may read this array.
        self._array = np.asarray(SimpleNamespace(__array_interface__=interface))

    def overlaps(self, other: "_Region") -> bool:
        # NumPy documents any positive `max_work`, though its type stubs allow only -1 and 0.
        return bool(np.may_share_memory(self._array, other._array, max_work=_MOST_WORK))  # type: ignore[arg-type]


@dataclass(frozen=True)
class _Use:
    task: int
    region: _Region
    writes: bool


class Dependencies:
    """The uses of memory in one step so far, by tasks numbered in the step's order. It keeps every tensor alive."""

    def __init__(self) -> None:
        self._uses: defaultdict[int, list[_Use]] = defaultdict(list)  # by the storage's address

    def conflicts(self, reads: Iterable[Tensor], writes: Iterable[Tensor]) -> set[int]:
        """The tasks that wrote any of these bytes, or read any that are now to be written."""
        return {
            use.task
            for region, is_written in _regions(reads, writes)
            for use in self._uses[region.storage.data_ptr()]
            if (is_written or use.writes) and region.overlaps(use.region)
        }

    def add(self, task: int, reads: Iterable[Tensor], writes: Iterable[Tensor]) -> None:
        for region, is_written in _regions(reads, writes):
            self._uses[region.storage.data_ptr()].append(_Use(task, region, is_written))


def _regions(reads: Iterable[Tensor], writes: Iterable[Tensor]) -> list[tuple[_Region, bool]]:
    groups = (reads, False), (writes, True)
    return [(_Region(tensor), is_written) for tensors, is_written in groups for tensor in tensors if tensor.numel()]
