"""Choosing a step's graph: on one stream or with branches. Branches must give the same bits, and be faster."""

import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from hashlib import sha256
from statistics import median
from typing import Any

from torch import Tensor

from ...ops import Ops, Result
from ...ops.access import Access, accesses
from ...utils.devices import seeded
from .. import graph
from ..graph import Capturer, Replay, Snapshot, Step
from ..streams.scheduler import Scheduler
from .availability import summary_of
from .compiling import Rehearsal
from .implementations import TWINS
from .plan import Plan, PlannedOps, Runner
from .plan_cache import Finding
from .trials import seconds_of

ONE_STREAM, BRANCHES, PRIORITY = "one stream", "branches", "branches with priority"

_CHECKED_STEPS = 3  # a task that runs too early reads the last step's values, so one step could hide it
_ROUNDS, _STEPS_IN_A_ROUND = 5, 3

_may_branch = ContextVar("may_branch", default=True)


@contextmanager
def without_branches() -> Iterator[None]:
    """For runs that share a GPU. They fill it together, and a timing of one alone says nothing about them."""
    token = _may_branch.set(False)
    try:
        yield
    finally:
        _may_branch.reset(token)


def capturer_for(ops: Ops, steps_done: Tensor) -> Capturer | None:
    """How a step on these ops is captured, if they have a plan. The generator's Adam writes `steps_done`."""
    return partial(_capture, ops.plan, steps_done) if isinstance(ops, PlannedOps) else None


class BranchedStep(Runner):
    """A step whose tasks are spread over streams. Each call shows the next one the generator's path."""

    def __init__(self, plan: Plan, step: Step, steps_done: Tensor, priority: bool) -> None:
        super().__init__(plan)
        self._step, self._steps_done, self._priority = step, steps_done, priority
        self._path: set[int] = set()

    def __call__(self) -> None:
        self._scheduler = Scheduler(self._path, self._priority)
        try:
            with warnings.catch_warnings(), self.in_charge(), self._scheduler.forked():
                # A discriminator's passes are on several streams by design, and autograd adds the waits.
                warnings.filterwarnings("ignore", "The AccumulateGrad node's stream")
                self._step()
            self._path = self._scheduler.main_path(self._steps_done)
        finally:
            del self._scheduler  # which frees the step's tensors

    def op(self, name: str, args: Sequence[Any]) -> Any:
        declared = list(accesses(TWINS[name], args))
        reads = [tensor for tensor, access in declared if Access.WRITE not in access]
        writes = [tensor for tensor, access in declared if Access.WRITE in access]
        return self._scheduler.task(name, partial(super().op, name, args), reads, writes)

    def task(
        self, function: Callable[[], Result], reads: Sequence[Tensor], writes: Sequence[Tensor], stream: Hashable
    ) -> Result:
        return self._scheduler.task("task", function, reads, writes, stream)


def _capture(plan: Plan, steps_done: Tensor, step: Step, start: Snapshot) -> Replay:
    """Every rank takes the same way through this, since each run of the step is a collective."""
    with graph.on_capture_stream(plan.device):
        signatures = Rehearsal(plan).run(step)
    replays = {ONE_STREAM: graph.capture(step)}
    if not (plan.may_branch and _may_branch.get()):
        return replays[ONE_STREAM]

    choices = [plan.findings[each].choice if each in plan.findings else None for each in signatures]
    key = f"graph {sha256(repr((signatures, choices)).encode()).hexdigest()[:16]}"
    known = plan.cache.findings.get(key)
    if len(set(plan.of_all_ranks(known and known.choice))) > 1:
        known = None
    # The bits are checked in every run, because a user's module may have changed under the same signature.
    forms = [form for form in (BRANCHES, PRIORITY) if known is None or form == known.choice]
    candidates = {form: BranchedStep(plan, step, steps_done, priority=form == PRIORITY) for form in forms}
    if forms and (fault := _add_checked(plan, replays, candidates, start)):
        plan.graph_finding = Finding(ONE_STREAM, {}, reason=fault)  # not cached: each run meets it, and names it
    else:
        plan.graph_finding = known or plan.cache.settle(key, _fastest(plan, replays), overwrite=True)
    return replays[plan.graph_finding.choice]


def _add_checked(
    plan: Plan, replays: dict[str, Replay], candidates: dict[str, BranchedStep], start: Snapshot
) -> str | None:
    """Add the candidates' graphs to `replays`. Returns why none is to be used, unless all give one stream's bits."""

    def take_steps(replay: Replay) -> None:
        start.restore()
        with seeded(0, plan.device):
            for _ in range(_CHECKED_STEPS):
                replay()

    def on_any_rank(fault: str | None) -> str | None:
        return next(filter(None, plan.of_all_ranks(fault)), None)

    take_steps(replays[ONE_STREAM])
    wanted = Snapshot(start.tensors)
    take_steps(replays[ONE_STREAM])
    if fault := on_any_rank(None if wanted.is_current() else "even on one stream the step does not repeat its bits"):
        return fault

    for form, step in candidates.items():
        fault = None
        try:
            replays[form] = graph.capture(step)
        except Exception as error:  # drivers and users' modules raise errors of many types
            fault = summary_of(error)
        if not (fault := on_any_rank(fault)):
            take_steps(replays[form])
            fault = on_any_rank(None if wanted.is_current() else "its bits differ from those of one stream")
        if fault:
            message = f"the step's CUDA graph runs without branches, which is slower: {fault}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
            return fault
    return None


def _fastest(plan: Plan, replays: dict[str, Replay]) -> Finding:
    """The forms are timed in turn, so that a change of clock speed hits all alike. The slowest rank counts."""
    rounds = [{form: _microseconds_of(replay, plan) for form, replay in replays.items()} for _ in range(_ROUNDS)]
    by_rank = plan.of_all_ranks({form: median(each[form] for each in rounds) for form in replays})
    times = {form: round(max(each[form] for each in by_rank), 2) for form in replays}
    choice = min(times, key=times.__getitem__)
    return Finding(choice, times, reason="branches are slower" if choice == ONE_STREAM else None)


def _microseconds_of(replay: Replay, plan: Plan) -> float:
    def run() -> None:
        for _ in range(_STEPS_IN_A_ROUND):
            replay()

    return 1e6 * seconds_of(run, plan.device) / _STEPS_IN_A_ROUND
