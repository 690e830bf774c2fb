"""The options of `fit`, and when its loop pauses to look at the stats, to save, and to see whether to stop."""

from time import monotonic
from typing import NamedTuple, Self

from ..config.rules import OFF, integer, number
from ..distributed.group import Group
from ..errors import SettingError
from ..runs.evaluations import Scorer

_REVIEW_SECONDS = 0.5  # between looks at the stats, each of which waits for the device
_LONGEST_STRETCH = 100  # steps that ranks launch without hearing from each other: too few to fill a launch queue


class FitOptions(NamedTuple):
    """The arguments of `fit`."""

    steps: int
    save_seconds: float = 60
    keep_every: int | None = None
    evaluate_every: int | None = None
    evaluator: Scorer | None = None

    def checked(self, has_folder: bool) -> Self:
        every = {name: (integer(1) | OFF).check(name, getattr(self, name)) for name in ("keep_every", "evaluate_every")}
        if any(every.values()) and not has_folder:
            raise SettingError("keep_every and evaluate_every need a folder to write to; give the trainer out")
        if self.evaluator is not None and not self.evaluate_every:
            raise SettingError("an evaluator needs evaluate_every")
        steps, seconds = integer(0).check("steps", self.steps), number().check("save_seconds", self.save_seconds)
        return self._replace(steps=steps, save_seconds=seconds, **every)


class Pause(NamedTuple):
    """What a pause is for, besides a look at the stats."""

    saves: bool
    keeps: bool
    scores: bool


class Pace:
    """A lone process goes by its clock. Ranks must pause at the same step, so at each pause they agree on the next."""

    def __init__(self, options: FitOptions, group: Group, steps: int, stops: list[int]) -> None:
        self._options, self._group, self._stops = options, group, stops
        self._paused = self._saved = monotonic()
        self._steps, self._next, self._stop_agreed = steps, steps + 1, False

    @property
    def stopped(self) -> bool:
        return bool(self._stops) if self._group.alone else self._stop_agreed

    def pause_at(self, steps: int) -> Pause | None:
        options, now = self._options, monotonic()
        keeps, scores = (bool(n and steps % n == 0) for n in (options.keep_every, options.evaluate_every))
        timed = now - self._saved >= options.save_seconds
        due = timed or now - self._paused >= _REVIEW_SECONDS if self._group.alone else steps >= self._next
        return Pause(timed or keeps, keeps, scores) if due or keeps or scores or steps == options.steps else None

    def go_on(self, steps: int, pause: Pause) -> None:
        stretch = int((steps - self._steps) * _REVIEW_SECONDS / max(monotonic() - self._paused, 1e-6))
        stops, stretches = zip(*self._group.all_gather((bool(self._stops), stretch)), strict=True)
        self._next, self._stop_agreed = steps + min(max(*stretches, 1), _LONGEST_STRETCH), any(stops)
        self._paused, self._steps = monotonic(), steps
        if pause.saves:
            self._saved = self._paused
