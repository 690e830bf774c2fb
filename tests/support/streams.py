"""A CPU's stand-in for CUDA streams, which finds races. It watches every ATen call, and sees no declaration.

Each stream has a vector clock: how many of every stream's calls are sure to be complete before its next one starts.
"""

import weakref
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from itertools import combinations
from unittest import mock

import numpy as np
import torch

from fastgman.distributed.ranks import ALONE
from fastgman.engine.dispatch.branching import BranchedStep
from fastgman.engine.dispatch.implementations import TWINS
from fastgman.engine.dispatch.plan import Plan
from fastgman.engine.step import Engine
from fastgman.engine.streams import scheduler
from fastgman.models.state import DRAWN, initial_state
from fastgman.utils.devices import CPU, deterministic_mode, seeded
from fastgman.utils.torch_internals import PlainDispatchMode

from .backends import feed_of


class Stream:
    def __init__(self, gpu=0, priority=0):
        self.priority, self.clock = priority, {}

    def record_event(self):
        return self.clock.copy()

    def wait_event(self, event):
        self.clock.update({stream: count for stream, count in event.items() if count > self.clock.get(stream, 0)})

    def wait_stream(self, other):
        self.wait_event(other.record_event())


@dataclass
class Call:
    label: str
    stream: Stream
    clock: dict

    def precedes(self, clock):
        return clock.get(self.stream, 0) >= self.clock[self.stream]

    def overlaps(self, other):
        return not self.precedes(other.clock) and not other.precedes(self.clock)


@dataclass
class Touch:
    call: Call
    writes: bool
    layout: tuple  # of the view: the storage's bytes, and the element's size, the offset, the shape and the strides

    @cached_property
    def mask(self):
        size, element, offset, shape, strides = self.layout
        mask = np.zeros(size, bool)
        byte_strides = (*(element * stride for stride in strides), 1)
        np.lib.stride_tricks.as_strided(mask[element * offset :], (*shape, element), byte_strides)[...] = True
        return mask


@dataclass
class Block:
    home: Stream | None = None  # on which it was allocated, if the simulation saw that
    touches: list = field(default_factory=list)


class Cuda:
    """What the scheduler needs of torch.cuda."""

    Stream = Stream

    def __init__(self):
        self.origin = self.current = Stream()

    def current_device(self):
        return 0

    def current_stream(self):
        return self.current

    @contextmanager
    def stream(self, stream):
        before, self.current = self.current, stream
        try:
            yield
        finally:
            self.current = before


@contextmanager
def simulated_streams():
    with mock.patch.multiple(scheduler, cuda=(cuda := Cuda()), _streams=cache(scheduler._streams.__wrapped__)):
        yield cuda


class Watcher(PlainDispatchMode):
    """Notes the bytes that each call touches, and the stream that it is on."""

    current = None  # the one that was made last

    def __init__(self, cuda):
        super().__init__()
        Watcher.current = self
        self.cuda, self.label, self.calls = cuda, None, []
        self._blocks, self._live, self._early_frees = [], weakref.WeakKeyDictionary(), []
        self._before = self.note("the work before the step")

    def note(self, label):
        stream = self.cuda.current
        stream.clock[stream] = stream.clock.get(stream, 0) + 1
        return Call(label, stream, stream.clock.copy())

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function.is_view or torch.Tag.inplace_view in function.tags:
            return result
        self.calls.append(call := self.note(self.label or str(function)))
        name, parameters = function.name(), function._schema.arguments
        given = dict(zip((each.name for each in parameters), args, strict=False)) | (kwargs or {})
        known = {tensor.untyped_storage() for tensor in _tensors(list(given.values()))}
        for parameter in () if "empty" in name else parameters:
            writes = bool(parameter.alias_info and parameter.alias_info.is_write)
            # Batch norm's schema does not admit that it updates its statistics.
            writes |= parameter.name.startswith("running_") and "backward" not in name and given.get("training", False)
            for tensor in _tensors(given.get(parameter.name)):
                self._touch(call, tensor, writes)
        for tensor in _tensors(result):
            if tensor.untyped_storage() not in known:  # the block may be one that this stream has only just freed
                self._touch(call, tensor, True).home = call.stream
        return result

    def faults(self):
        """All that could go wrong on a GPU."""
        found = [f"{call.label} is not forked" for call in self.calls if not self._before.precedes(call.clock)]
        found += [f"{call.label} is not joined" for call in self.calls if not call.precedes(self.cuda.origin.clock)]
        for block in filter(_is_on_several_streams, self._blocks):
            for a, b in combinations(block.touches, 2):
                if (a.writes or b.writes) and not a.call.precedes(b.call.clock) and (a.mask & b.mask).any():
                    found.append(f"{b.call.label} races with {a.call.label}")
        return sorted({*found, *self._early_frees})

    def _touch(self, call, tensor, writes):
        storage = tensor.untyped_storage()
        if storage not in self._live:
            self._blocks.append(Block())
            self._live[storage] = self._blocks[-1]
            weakref.finalize(storage, _freed, self._blocks[-1], self.cuda.origin, self._early_frees).atexit = False
        layout = storage.nbytes(), tensor.element_size(), tensor.storage_offset(), tensor.shape, tensor.stride()
        self._live[storage].touches.append(Touch(call, writes, layout))
        return self._live[storage]


def _is_on_several_streams(block):
    return len({touch.call.stream for touch in block.touches}) > 1


def _freed(block, origin, faults):
    """The allocator may give the block to its home stream's next call at once."""
    for touch in block.touches if block.home else ():
        if not touch.call.precedes(block.home.clock) and not touch.call.precedes(origin.clock):
            faults.append(f"a buffer is freed while {touch.call.label} may still use it")


def _tensors(value):
    if isinstance(value, tuple | list):
        return [tensor for item in value for tensor in _tensors(item)]
    return [value] if isinstance(value, torch.Tensor) and value.numel() else []


class TwinsPlan(Plan):
    """Runs every twin untried, and tells a watcher which op it is."""

    def choose(self, name, args):
        def labelled(*args):
            Watcher.current.label = name
            result = TWINS[name](*args)
            Watcher.current.label = None
            return result

        return labelled


def watched_step(spec, ranks=ALONE, given=DRAWN, during=None):
    """Take a step as a capture would, after a warm-up, and return its watcher. `during` is a context for that step."""
    plan = TwinsPlan(CPU)
    with deterministic_mode(CPU), seeded(0, CPU), simulated_streams() as cuda:
        engine = Engine(spec, feed_of(spec, CPU, plan.ops), initial_state(spec), torch.float32, plan.ops, ranks)
        step = BranchedStep(plan, partial(engine._step, given), engine._steps_done, priority=True)
        Watcher(cuda)
        engine.step(given)
        step()
        with during or nullcontext(), Watcher(cuda) as watcher:
            step()
    return watcher
