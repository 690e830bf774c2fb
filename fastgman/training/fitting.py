"""The loop of `fit`: steps, with pauses to look at the stats, to save, and to see whether to stop."""

from collections.abc import Callable, Generator
from contextlib import ExitStack
from time import monotonic
from typing import NamedTuple

import torch

from ..distributed.group import Group
from ..method.stats import Stats
from ..runs.evaluations import Scorer
from .recorder import Recorder

_REVIEW_SECONDS = 0.5  # between looks at the stats, each of which waits for the device
_LONGEST_STRETCH = 100  # steps that ranks launch without hearing from each other: too few to fill a launch queue


class Schedule(NamedTuple):
    """The arguments of `fit`, checked."""

    steps: int
    save_seconds: float = 60
    keep_every: int | None = None
    evaluate_every: int | None = None
    evaluator: Scorer | None = None


class _Pace:
    """A lone process goes by its clock. Ranks must pause at the same step, so at each pause they agree on the next."""

    def __init__(self, group: Group, steps: int, stops: list[int]) -> None:
        self._group, self._stops, self._paused, self._steps = group, stops, monotonic(), steps
        self._next, self._stop_agreed = steps + 1, False

    @property
    def stopped(self) -> bool:
        return bool(self._stops) if self._group.alone else self._stop_agreed

    def is_due(self, steps: int, saves: bool) -> bool:
        return saves or monotonic() - self._paused >= _REVIEW_SECONDS if self._group.alone else steps >= self._next

    def go_on(self, steps: int) -> None:
        stretch = int((steps - self._steps) * _REVIEW_SECONDS / max(monotonic() - self._paused, 1e-6))
        stops, stretches = zip(*self._group.all_gather((bool(self._stops), stretch)), strict=True)
        self._next, self._stop_agreed = steps + min(max(*stretches, 1), _LONGEST_STRETCH), any(stops)
        self._paused, self._steps = monotonic(), steps


def fitting(
    advance: Callable[[], None],
    steps: int,
    schedule: Schedule,
    recorder: Recorder,
    group: Group,
    device: torch.device,
    stops: list[int],
) -> Generator[Stats | None, None, None]:
    """Go on from `steps`, yielding after each step, with its stats at a pause."""
    folder = recorder.folder
    with ExitStack() as stack:
        with group.together():
            if folder:
                stack.enter_context(folder.held())
        pace, saved = _Pace(group, steps, stops), monotonic()
        while steps < schedule.steps and not pace.stopped:
            started, steps, stats = monotonic(), steps + 1, None
            advance()
            keep, evaluate = (bool(n and steps % n == 0) for n in (schedule.keep_every, schedule.evaluate_every))
            timed = folder is not None and started - saved >= schedule.save_seconds
            pauses = keep or evaluate or steps == schedule.steps or pace.is_due(steps, timed)
            if pauses:
                group.wait_for(device)
                with group.together():
                    stats = recorder.review()
            if folder:
                folder.seconds += monotonic() - started
            if pauses:
                with group.together():
                    if folder and (keep or evaluate or timed):
                        recorder.save(keep, schedule.evaluator if evaluate else None, pictures=keep or timed)
                        saved = monotonic() if keep or timed else saved
                pace.go_on(steps)
            yield stats
        group.wait_for(device)
        with group.together():
            recorder.save(scorer=None if pace.stopped else schedule.evaluator)
