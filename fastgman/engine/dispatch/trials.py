"""Trying implementations of an op on scratch buffers: are they right, do they repeat, and how fast are they?"""

from collections.abc import Callable, Sequence
from statistics import median
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from ...method.formulas import widen
from ...ops.access import Access, accesses
from ...utils.devices import seeded
from ...utils.torch_internals import tensors_in, tree_map_only
from ..graph import can_capture, capture
from .implementations import Op

# Of an output's largest change. One rounding to bf16 is up to 0.004, and a kernel rounds twice at most.
_TOLERANCE, _ROUNDED_TOLERANCE = 1e-3, 1e-2
_ALIGNMENT = 16  # elements. Triton compiles another kernel for an address that is less aligned
_ROUNDS, _CALLS_IN_A_GRAPH = 5, 5
_SMALL_SETTING = 0.01  # stands in where a schedule starts at 0


class Trial:
    """Random arguments with the layout of real ones, and what the twin does to them in float32.

    The real floats would not do: at a first step biases and moments are 0, which hides faults. Integers, such as
    labels, counters and masks, keep their real values. So do settings such as λ, since a registered formula need not
    be defined for any other.
    """

    def __init__(self, twin: Op, args: Sequence[Any]) -> None:
        declared = list(accesses(twin, args))
        self._device = declared[0][0].device
        self._source = torch.Generator(self._device).manual_seed(0)
        self._template = tuple(args)
        self._is_copied = [Access.TOO_LARGE_TO_COPY not in access for _, access in declared]
        self._before = [self._made_up(tensor, access) for tensor, access in declared]
        self._before_copied = self._copied(self._before)
        rounds = any(tensor.is_floating_point() and tensor.element_size() < 4 for tensor in self._before_copied)
        self._tolerance = _ROUNDED_TOLERANCE if rounds else _TOLERANCE
        self._wanted = self._effects(twin, lambda t: _copy(widen(t) if t.is_floating_point() else t))

    def error_of(self, op: Op, twice: bool = True) -> float:
        """The largest error in any output, as a share of that output's largest change. Raises if it is wrong."""
        got = self._effects(op, _copy)
        befores = [*self._before_copied, *[None] * (len(got) - len(self._before_copied))]
        error = max(self._error(*each) for each in zip(got, self._wanted, befores, strict=True))
        if twice and not all(map(torch.equal, got, self._effects(op, _copy))):
            raise ArithmeticError("two runs of it differ")
        return error

    def microseconds_of(self, op: Op) -> float:
        """On a GPU inside a graph, as in a step, so that launches cost what they will."""
        args = self._arguments(_copy)
        calls = _CALLS_IN_A_GRAPH if can_capture(self._device) else 1

        def run() -> None:
            for _ in range(calls):
                op(*args)

        timed = capture(run) if can_capture(self._device) else run
        return 1e6 * median(seconds_of(timed, self._device) for _ in range(_ROUNDS)) / calls

    def _made_up(self, tensor: Tensor, access: Access) -> Tensor:
        if Access.TOO_LARGE_TO_COPY in access:
            return tensor
        copy = _copy(tensor)
        if copy.is_floating_point() and copy.dim() == 0 and Access.WRITE not in access:
            copy.masked_fill_(copy == 0, _SMALL_SETTING)
        elif copy.is_floating_point():
            stored = _stored(copy).normal_(generator=self._source)
            if Access.NOT_NEGATIVE in access:
                stored.abs_()
            if Access.FILTERS in access:  # so that a long sum does not drown the bias
                stored.mul_(copy.shape[-3:].numel() ** -0.5)
        return copy

    def _arguments(self, copy: Callable[[Tensor], Tensor]) -> tuple[Any, ...]:
        """The op's arguments, with a fresh copy of each made-up tensor in the real one's place."""
        pairs = zip(self._before, self._is_copied, strict=True)
        tensors = (copy(tensor) if is_copied else tensor for tensor, is_copied in pairs)
        return tree_map_only(Tensor, lambda _: next(tensors), self._template)

    def _copied(self, tensors: list[Tensor]) -> list[Tensor]:
        return [tensor for tensor, is_copied in zip(tensors, self._is_copied, strict=True) if is_copied]

    def _effects(self, op: Op, copy: Callable[[Tensor], Tensor]) -> list[Tensor]:
        """Its results, and all its arguments afterwards: those that it only reads must be as they were."""
        args = self._arguments(copy)
        with seeded(0, self._device):  # a registered formula may draw
            result = op(*args)
        return self._copied(tensors_in(args)) + tensors_in(result)

    def _error(self, got: Tensor, wanted: Tensor, before: Tensor | None) -> float:
        if not wanted.is_floating_point():
            if not torch.equal(got, wanted):
                raise ArithmeticError("its integers differ from its twin's")
            return 0.0
        # An update in place is judged by its change, which can be far smaller than the value, and by the rounding.
        size = _largest(wanted)
        change = size if before is None else min(_largest(wanted - before), size)
        error, allowed = _largest(got - wanted), self._tolerance * change + 2 * torch.finfo(wanted.dtype).eps * size
        if not error <= allowed:
            raise ArithmeticError(f"it differs from its twin by {error:.3g}, where {allowed:.3g} is allowed")
        return error / (size if got.element_size() < 4 else change) if change else 0.0


def _largest(tensor: Tensor) -> float:
    return float(tensor.abs().max()) if tensor.numel() else 0.0


def _copy(tensor: Tensor) -> Tensor:
    """With the same strides and alignment."""
    offset = int(tensor.storage_offset()) % _ALIGNMENT
    extent = 1 + sum(max(size - 1, 0) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    copy = tensor.new_empty(offset + extent).as_strided(tensor.shape, tensor.stride(), offset)
    _stored(copy).copy_(_stored(tensor.detach()))
    return copy


def _stored(tensor: Tensor) -> Tensor:
    """An expanded axis has one element in memory."""
    return tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]


def seconds_of(run: Callable[[], None], device: torch.device) -> float:
    """How long the device takes for one call."""
    if device.type != "cuda":
        started = perf_counter()
        run()
        return perf_counter() - started
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    run()  # keeps the device busy while the timed launch is on its way
    start.record()
    run()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3
