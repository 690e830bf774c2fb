"""The options of `fit`, and when its loop pauses to look at the stats, to save, and to see whether to stop."""

from collections.abc import Callable
from time import monotonic
from typing import Any, NamedTuple, Self

from ..config.rules import OFF, integer, number
from ..data.images import Reading
from ..data.samples import Samples
from ..distributed.group import Group
from ..errors import SettingError
from ..evaluation.quality import Evaluator
from ..method.stats import Stats
from ..runs.evaluations import Scorer
from ..runs.recipe import Recipe, described

# A stretch, the steps from one pause to the next, is doubled or halved until its seconds lie between these.
_SHORT_SECONDS, _LONG_SECONDS = 0.125, 0.75
_LONGEST_STRETCH = 100  # steps that ranks launch without hearing from each other: too few to fill a launch queue


class FitOptions(NamedTuple):
    """The arguments of `fit`."""

    steps: int
    save_seconds: float = 60
    keep_every: int | None = None
    evaluate_every: int | None = None
    evaluator: Scorer | None = None
    callback: Callable[[Any, Stats], object] | None = None
    callback_every: int | None = None  # None if no rank has a callback

    def checked(self, has_folder: bool) -> Self:
        """With plain Python numbers. A bad option raises a SettingError."""
        every = {name: (integer(1) | OFF).check(name, getattr(self, name)) for name in ("keep_every", "evaluate_every")}
        if any(every.values()) and not has_folder:
            raise SettingError("keep_every and evaluate_every need a folder to write to; give the trainer out")
        if self.evaluator is not None and not self.evaluate_every:
            raise SettingError("an evaluator needs evaluate_every")
        if not isinstance(self.evaluator, Scorer | None):
            raise SettingError(
                "evaluator must be a fastgman.Evaluator, or have the methods score(run) and identity(run); "
                f"got {self.evaluator!r}"
            )
        if self.callback is not None and not callable(self.callback):
            raise SettingError(f"callback must be a function of (trainer, stats); got {type(self.callback).__name__}")
        return self._replace(
            steps=integer(0).check("steps", self.steps),
            save_seconds=number().check("save_seconds", self.save_seconds),
            callback_every=integer(1).check("callback_every", self.callback_every),
            **every,
        )

    def owes_score(self, steps: int) -> bool:
        """Whether a run that resumes here was due a score. It may have been killed just after its checkpoint."""
        return bool(
            self.evaluator and self.evaluate_every and 0 < steps < self.steps and steps % self.evaluate_every == 0
        )

    def recipe(self, reading: Reading, samples: Samples) -> Recipe:
        """What `fastgman resume` needs in order to repeat the call. The evaluator's data are None if it cannot."""
        fit = {name: getattr(self, name) for name in ("steps", "save_seconds", "keep_every", "evaluate_every")}
        if type(evaluator := self.evaluator) is not Evaluator:
            return {"fit": fit, "evaluator": evaluator and {"data": None}}
        real = described(evaluator.reading)
        own = evaluator.reading.source is samples.host or (real is not None and real == described(reading))
        return {"fit": fit, "evaluator": {"data": "own" if own else real, "options": evaluator.options}}


class Pause(NamedTuple):
    """What a pause is for, besides a look at the stats."""

    saves: bool = False  # the checkpoint and the pictures
    keeps: bool = False  # a copy of the checkpoint
    scorer: Scorer | None = None
    calls: bool = False  # the callback
    waits: bool = True  # Otherwise the device keeps running, and the pause's work is done at the next one.
    goes_on: bool = False  # whether more steps are to come


class Pace:
    """Pauses come by the count of steps, since ranks must share them and a GPU's clock is not the host's."""

    def __init__(self, options: FitOptions, group: Group, steps: int, stops: list[int]) -> None:
        self._options, self._group, self._stops = options, group, stops
        self._intervals = (options.keep_every, options.evaluate_every, options.callback_every)
        self._paused = self._saved = monotonic()
        self._steps, self._stretch, self._next = steps, 1, steps + 1
        self._signalled = self.finished = False  # by a signal on any rank; by a callback

    @property
    def interrupted(self) -> bool:
        """Whether a signal has ended the run. Ranks learn that at a pause."""
        return bool(self._stops) if self._group.alone else self._signalled

    def pause_at(self, steps: int) -> Pause | None:
        """What is due after this step."""
        options, timed = self._options, monotonic() - self._saved >= self._options.save_seconds
        if steps < self._next and not (timed and self._group.alone):
            return None
        keeps, scores, calls = (bool(every and steps % every == 0) for every in self._intervals)
        waits = scores or calls or steps >= options.steps or not self._group.alone
        # A process may be killed soon after a signal, so its score is left to the resumed run.
        scorer = options.evaluator if scores and not self._stops else None
        return Pause(timed or keeps, keeps, scorer, calls, waits, goes_on=steps < options.steps)

    def go_on(self, steps: int, pause: Pause, finished: bool) -> None:
        """Agree on the next pause, and on whether to stop."""
        taken, seconds, stretch = steps - self._steps, monotonic() - self._paused, self._stretch
        if seconds < _SHORT_SECONDS:
            stretch = max(stretch, 2 * taken)
        elif seconds > _LONG_SECONDS and not (pause.saves or pause.scorer):
            stretch = max(1, taken // 2)
        signals, ends, stretches = zip(*self._group.all_gather((bool(self._stops), finished, stretch)), strict=True)
        self._signalled, self.finished = any(signals), any(ends)
        self._stretch = stretch if self._group.alone else min(*stretches, _LONGEST_STRETCH)
        multiples = (steps + every - steps % every for every in self._intervals if every)
        self._next = min(steps + self._stretch, self._options.steps, *multiples)
        self._paused, self._steps = monotonic(), steps
        if pause.saves:
            self._saved = self._paused
