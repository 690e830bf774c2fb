"""Running one step's tasks on several streams, with a wait wherever two of them use the same bytes.

The host still issues the tasks in the step's order, so random draws and Python state are as on one stream. A capture
turns the waits into the graph's edges.

The allocator gives a freed block to the next tensor on the stream that made it, with no wait. Three rules make that
safe: a task's scratch stays on its stream, every declared or returned tensor lives until the final join, and a buffer
that is allocated between tasks comes from a stream that runs nothing.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from torch import Tensor, cuda

from ...ops import Result
from ...utils.torch_internals import PlainDispatchMode, tensors_in, tensors_written_by
from .dependencies import Dependencies

# torch deals out 32 streams of each priority in turn. At the usual priorities, 0 and -1, another thread might hold one
# of ours, and its work would be captured too.
_PRIORITY, _HIGH_PRIORITY = -2, -3
_PATH_STREAMS, _SIDE_STREAMS = 8, 20

_ALLOCATIONS = {"aten::empty", "aten::empty_like", "aten::empty_strided", "aten::new_empty", "aten::new_empty_strided"}
# Their results are needed only much later, so they should fill the gaps in the path and not hold it up.
_OFF_THE_PATH = {"gather", "dropout_masks", "weight_gradient", "linear_head_gradient", "embedding_gradient"}


@cache
def _streams(gpu: int, priority: int) -> list[cuda.Stream]:
    return [cuda.Stream(gpu, priority=priority) for _ in range(1 + _SIDE_STREAMS + _PATH_STREAMS)]


@dataclass
class _Lane:
    """A stream, and what this step has put on it."""

    stream: cuda.Stream
    last: int | None = None  # its latest task
    owners: int = 0  # how many names are tied to it


@dataclass(frozen=True)
class _Task:
    name: str
    needs: set[int]  # the earlier tasks that it conflicts with
    follows: set[int]  # all that are complete when it is, itself included
    done: cuda.Event


class Scheduler:
    """For one run of a step. Its `main_path` tells the next run's scheduler which tasks are the `path`.

    Tasks on the path have streams of their own, so they never queue behind the others. `priority` also puts their
    kernels first whenever several are ready.
    """

    def __init__(self, path: set[int], priority: bool) -> None:
        gpu = cuda.current_device()
        idle, *streams = _streams(gpu, _PRIORITY)
        path_streams = _streams(gpu, _HIGH_PRIORITY) if priority else streams
        self._idle = _Lane(idle)
        self._side_lanes = [_Lane(stream) for stream in streams[:_SIDE_STREAMS]]
        self._path_lanes = [_Lane(stream) for stream in path_streams[-_PATH_STREAMS:] if stream != idle]
        self._named_lanes: dict[Hashable, _Lane] = {}
        self._path = path
        self._tasks: list[_Task] = []
        self._dependencies = Dependencies()
        self._in_task = False

    @contextmanager
    def forked(self) -> Iterator[None]:
        """Branch off the current stream, which then waits for every branch, even after an error."""
        caller = cuda.current_stream()
        self._start = caller.record_event()
        self._idle.stream.wait_event(self._start)
        self._between_tasks = _BetweenTasks(self._run_operator)
        try:
            with cuda.stream(self._idle.stream), self._between_tasks:
                yield
        finally:
            del self._between_tasks  # It refers back to this, and the cycle would keep the step's tensors alive.
            used = [lane for lane in (*self._path_lanes, *self._side_lanes) if lane.last is not None]
            for lane in (self._idle, *used):
                caller.wait_stream(lane.stream)

    def task(
        self,
        name: str,
        function: Callable[[], Result],
        reads: Sequence[Tensor],
        writes: Sequence[Tensor],
        stream: Hashable = None,
    ) -> Result:
        """Run a task after all that conflict with it. Tasks that name the same `stream` share one."""
        if self._in_task:  # the outer task has declared it all
            return function()
        with self._between_tasks.paused():
            needs = self._dependencies.conflicts(reads, writes)
            if stream is None:
                return self._run(name, function, reads, writes, needs, self._lane_for(needs))
            if stream not in self._named_lanes:
                self._named_lanes[stream] = self._best_of(self._side_lanes, needs)
                self._named_lanes[stream].owners += 1
            return self._run(name, function, reads, writes, needs, self._named_lanes[stream])

    def main_path(self, goal: Tensor) -> set[int]:
        """The last task to write `goal`, and those that lead to it other than through work that can wait."""
        path = {max(self._dependencies.conflicts([goal], []))}
        for number in reversed(range(len(self._tasks))):
            if number in path:
                path |= {need for need in self._tasks[number].needs if self._tasks[need].name not in _OFF_THE_PATH}
        return path

    def _run_operator(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """A torch call between tasks is a task too, which its schema declares."""
        function, name = partial(operator, *args, **kwargs), operator.name().partition(".")[0]
        if operator.is_view:
            return function()
        if name in _ALLOCATIONS:
            return self._run(name, function, [], [], set(), self._idle)
        reads, writes = tensors_in((args, kwargs)), tensors_written_by(operator, args, kwargs)
        if operator.namespace != "aten" or any(tensor.requires_grad for tensor in reads):
            raise RuntimeError(f"{name} must be in a task, since autograd and collectives choose streams themselves")
        needs = self._dependencies.conflicts(reads, writes)
        return self._run(name, function, reads, writes, needs, self._lane_for(needs))

    def _lane_for(self, needs: set[int]) -> _Lane:
        return self._best_of(self._path_lanes if len(self._tasks) in self._path else self._side_lanes, needs)

    def _best_of(self, lanes: list[_Lane], needs: set[int]) -> _Lane:
        """Best is a lane whose last task must be waited for anyway, then an unused one, then the longest idle."""
        awaited = set().union(*(self._tasks[need].follows for need in needs))

        def cost(lane: _Lane) -> tuple[int, int]:
            if lane.last is None:
                return lane.owners, 0
            return lane.owners, -1 - lane.last if lane.last in awaited else 1 + lane.last

        return min(lanes, key=cost)

    def _run(
        self,
        name: str,
        function: Callable[[], Result],
        reads: Sequence[Tensor],
        writes: Sequence[Tensor],
        needs: set[int],
        lane: _Lane,
    ) -> Result:
        number = len(self._tasks)
        follows = {number}
        if lane.last is None:
            lane.stream.wait_event(self._start)
        else:
            follows |= self._tasks[lane.last].follows
        for need in sorted(needs, reverse=True):  # a wait for a later task often covers the earlier ones
            if need not in follows:
                lane.stream.wait_event(self._tasks[need].done)
                follows |= self._tasks[need].follows
        lane.last = number
        self._dependencies.add(number, reads, writes)  # now, since the task may give a tensor another storage
        self._in_task = True
        try:
            with cuda.stream(lane.stream):
                result = function()
        finally:
            self._in_task = False
        self._tasks.append(_Task(name, needs, follows, lane.stream.record_event()))
        self._dependencies.add(number, [], tensors_in(result))
        return result


class _BetweenTasks(PlainDispatchMode):
    """Hands each torch call to a function."""

    def __init__(self, run: Callable[[Any, Sequence[Any], dict[str, Any]], Any]) -> None:
        super().__init__()
        self._run = run

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._run(func, args, kwargs or {})

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Some of torch's ops compute in another way under any dispatch mode, so tasks run outside this one."""
        self.__exit__(None, None, None)
        try:
            yield
        finally:
            self.__enter__()
