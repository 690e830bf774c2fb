"""Every weight of a run in one flat buffer, beside its gradient, Adam's moments and its copies."""

from dataclasses import dataclass, field
from math import prod

import torch
from torch import Tensor

from ..models.state import ADAM_MEAN, ADAM_SQUARE, AVERAGE, State, is_head
from ..ops.optimiser import AdamBuffers
from ..utils.memory import host_bytes

_ALIGNMENT = 64  # elements: every slot starts where vector loads can
CHANNELS_LAST = (0, 2, 3, 1)


def _aligned(count: int) -> int:
    return -(-count // _ALIGNMENT) * _ALIGNMENT


@dataclass
class Slot:
    """Weights of one shape from G networks, stacked. The views [G, ...] exist once the buffer is allocated."""

    names: list[str]
    shape: tuple[int, ...]  # of one weight, in torch.nn's order of elements
    order: tuple[int, ...]  # in which those axes are stored
    start: int

    weight: Tensor = field(init=False)
    compute_weight: Tensor = field(init=False)  # the weight in the compute dtype
    gradient: Tensor = field(init=False)

    def view(self, buffer: Tensor) -> Tensor:
        stored = (len(self.names), *(self.shape[axis] for axis in self.order))
        return buffer[self.start : self.start + prod(stored)].view(stored)

    def standard(self, stored: Tensor) -> Tensor:
        """One network's weight, with its axes in torch.nn's order."""
        return stored.permute([self.order.index(axis) for axis in range(len(self.order))])

    def named_views(self, buffer: Tensor) -> State:
        return dict(zip(self.names, map(self.standard, self.view(buffer)), strict=True))


class FlatWeights:
    """Players reserve their slots; then the buffers are allocated, once."""

    def __init__(self, device: torch.device, compute_dtype: torch.dtype) -> None:
        self.device, self.compute_dtype = device, compute_dtype
        self.dtype = torch.promote_types(compute_dtype, torch.float32)
        self.size = self._map_bytes = 0
        self._slots: list[Slot] = []
        self._adopted: list[tuple[Slot, Tensor]] = []

    def reserve(self, names: list[str], shape: tuple[int, ...], order: tuple[int, ...] | None = None) -> Slot:
        self._slots.append(Slot(names, shape, order or tuple(range(len(shape))), self.size))
        self.size += _aligned(len(names) * prod(shape))
        return self._slots[-1]

    def adopt(self, name: str, parameter: Tensor) -> Slot:
        """Reserve a slot that will become the storage of a module's parameter, in the layout that it has now."""
        order = tuple(sorted(range(parameter.dim()), key=parameter.stride, reverse=True))
        self._adopted.append((self.reserve([name], tuple(parameter.shape), order), parameter))
        return self._slots[-1]

    def allocate(self, averaged: int, stats: int) -> None:
        """The first `averaged` elements also get a running average.

        A row of `stats` lies before the gradients in `exchanged`, so that ranks average both in one call.
        """
        self.weights, self.mean, self.square = (self.zeros(self.size) for _ in range(3))
        self.exchanged = self.zeros(_aligned(stats) + self.size)
        self.stats, self.gradients = self.exchanged[:stats], self.exchanged[_aligned(stats) :]
        self.average = self.zeros(averaged)
        rounds = self.compute_dtype != self.dtype
        self.compute_weights = self.zeros(self.size if rounds else 0).to(self.compute_dtype)
        for slot in self._slots:
            slot.weight, slot.gradient = slot.view(self.weights), slot.view(self.gradients)
            slot.compute_weight = slot.view(self.compute_weights) if rounds else slot.weight
        for slot, parameter in self._adopted:
            # Even the stride of an axis of length 1 is kept: a convolution chooses its output's layout by it.
            parameter.data = slot.weight.as_strided(parameter.shape, parameter.stride())

    def adam_buffers(self, start: int, stop: int) -> AdamBuffers:
        buffers = self.weights, self.gradients, self.mean, self.square, self.compute_weights, self.average
        return AdamBuffers(*(buffer[start:stop] for buffer in buffers))

    def start_of_heads(self) -> int:
        """Where the built-in discriminators' heads begin. They lie at the end of the buffer."""
        return next(slot.start for slot in self._slots if is_head(slot.names[0]))

    def zeros(self, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=self.dtype, device=self.device)

    def feature_map(self, groups: int, blocks: int, batch: int, size: tuple[int, int], channels: int) -> Tensor:
        shape = (groups, blocks, *size, batch, channels)
        self._map_bytes += prod(shape) * self.compute_dtype.itemsize
        if self.device.type == "cpu" and self._map_bytes > host_bytes():
            raise MemoryError  # Linux would promise the memory now, and kill the process when it is used
        return torch.empty(shape, dtype=self.compute_dtype, device=self.device)

    def named_views(self) -> State:
        """Views of all that a checkpoint keeps, under its names and in its order of elements."""
        buffers = {"": self.weights, ADAM_MEAN: self.mean, ADAM_SQUARE: self.square, AVERAGE: self.average}
        return {
            prefix + name: view
            for prefix, buffer in buffers.items()
            for slot in self._slots
            if slot.start < len(buffer)
            for name, view in slot.named_views(buffer).items()
        }
