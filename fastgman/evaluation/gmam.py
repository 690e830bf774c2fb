"""GMAM: two runs swap generators, and each one's discriminators judge both."""

from math import log
from typing import NamedTuple

from torch import Tensor
from torch.nn.functional import interpolate

from ..config.settings import Config
from ..data.labels import GivenLabels
from ..data.samples import is_image_shape
from ..errors import DivergenceError, RunError
from ..method.aggregates import AGGREGATES, MAGNITUDE_FLOOR
from ..method.objectives import OBJECTIVES
from ..models.state import RAW_LAM
from ..runs.run import Run
from ..utils.devices import deterministic_mode
from .judging import COUNT, Draws, Shown, game_of, logits_of
from .subjects import OWN_DATA, Data, RunLike, as_run, data_for


class Gmam(NamedTuple):
    """F^a(b) is run a's aggregate of the minimax values that its discriminators give b's generator."""

    first: float  # log(F^a(b) / F^a(a)): positive when a's discriminators find b's generator harder than their own
    second: float  # log(F^b(a) / F^b(b)): the same from b's side

    @property
    def score(self) -> float:
        """Positive favours b."""
        return self.first - self.second

    @property
    def indeterminate(self) -> bool:
        """Whether the two sides disagree."""
        return self.first * self.second > 0


def gmam(
    run_a: RunLike,
    run_b: RunLike,
    data: Data = OWN_DATA,
    *,
    count: int = COUNT,
    seed: int = 0,
    labels: GivenLabels | None = None,
) -> Gmam:
    """Compare two runs, given as folders, `Run`s or `Trainer`s, on `count` real and as many fake samples.

    `data` is by default what the runs were trained on. Conditional runs need `labels` if the data bring none.
    """
    runs = [as_run(run_a), as_run(run_b)]
    return Arena(Draws(*data_for(runs, data, labels), count, seed)).gmam(*runs)


def has_gmam(config: Config) -> bool:
    return config.objective in OBJECTIVES.built_in and OBJECTIVES[config.objective].is_log_loss


class Arena:
    """Remembers the terms that pairs of runs share."""

    def __init__(self, draws: Draws) -> None:
        self._draws = draws
        self._fakes: dict[Run, Shown] = {}  # of the last generator alone, since they are large
        self._real_logits: dict[Run, Tensor] = {}
        self._aggregates: dict[tuple[Run, Run], float] = {}

    def gmam(self, a: Run, b: Run) -> Gmam:
        a_of_a, b_of_a = self.aggregate(a, a), self.aggregate(b, a)
        a_of_b, b_of_b = self.aggregate(a, b), self.aggregate(b, b)
        return Gmam(log(a_of_b / a_of_a), log(b_of_a / b_of_b))

    def aggregate(self, judge: Run, maker: Run) -> float:
        """-F^judge(maker), which is positive. It is quickest to ask all judges about one maker before the next."""
        if not has_gmam(judge.config):
            raise RunError(f"GMAM needs discriminators trained on the log-loss, not on {judge.config.objective!r}")
        if judge.config.conditional != maker.config.conditional:
            raise RunError("GMAM cannot compare a conditional run with one that is not, whose samples have no labels")
        if (judge, maker) not in self._aggregates:
            with deterministic_mode(judge.device):
                real, fake = self._logits(judge, maker)
                if not (real.isfinite().all() and fake.isfinite().all()):
                    raise DivergenceError("a run's networks, when GMAM evaluates them", maker.steps)
                self._aggregates[judge, maker] = max(-_minimax_aggregate(judge, real, fake), MAGNITUDE_FLOOR)
        return self._aggregates[judge, maker]

    def _logits(self, judge: Run, maker: Run) -> tuple[Tensor, Tensor]:
        draws = self._draws
        if judge not in self._real_logits:
            self._real_logits[judge] = logits_of(judge, draws.real(judge), draws.seed)
        if maker not in self._fakes:
            self._fakes = {maker: draws.fakes(maker)}
        samples, labels = self._fakes[maker]
        fitted = Shown(_fitted(samples, judge.spec.shape), labels)
        return self._real_logits[judge], logits_of(judge, fitted, draws.seed + 1)


def _fitted(fakes: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Images are fitted as real ones are: cropped about the centre to the judge's proportions, and resized."""
    made = tuple(fakes.shape[1:])
    if made == shape:
        return fakes
    if not (is_image_shape(made) and is_image_shape(shape) and made[0] == shape[0]):
        raise RunError(f"runs whose samples have shapes {made} and {shape} cannot be compared")
    scale = min(made[1] / shape[1], made[2] / shape[2])
    for axis in (2, 3):
        length = max(round(scale * shape[axis - 1]), 1)
        fakes = fakes.narrow(axis, (fakes.shape[axis] - length) // 2, length)
    return interpolate(fakes, shape[1:], mode="bicubic", antialias=True).clamp_(-1, 1)


def _minimax_aggregate(run: Run, real: Tensor, fake: Tensor) -> float:
    game = game_of(run, real)._replace(objective=OBJECTIVES["minimax"])
    raw_lam = run.state[RAW_LAM].double()
    # Minimax values are negative. An aggregate that was made for positive losses gives way to the plain mean.
    even_game = real.new_full((len(real),), -log(4))
    if game.aggregate.name == "hypervolume" or not game.aggregated(even_game, raw_lam).aggregate < 0:
        game = game._replace(aggregate=AGGREGATES["arithmetic"], lam=0.0, learns_lam=False)
    return float(game.outcome(real, fake, game.values(real, fake), raw_lam).aggregate)
