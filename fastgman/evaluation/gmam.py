"""GMAM: two runs swap generators, and each one's discriminators judge both."""

from dataclasses import replace
from math import log
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from ..config.rules import SEED, integer
from ..config.settings import Config
from ..data.images import Reading
from ..data.samples import is_image_shape, load_samples
from ..data.sources import Source
from ..errors import DivergenceError, RunError
from ..method.aggregates import MAGNITUDE_FLOOR
from ..method.formulas import as_network_input
from ..method.objectives import OBJECTIVES
from ..models.state import RAW_LAM, booster_state, copy_into
from ..runs.run import Run
from ..utils.devices import CPU, deterministic_mode, seeded
from .subjects import RunLike, as_run

COUNT = 1000
_AT_ONCE = 250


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


def gmam(run_a: RunLike, run_b: RunLike, data: Source | Reading, *, count: int = COUNT, seed: int = 0) -> Gmam:
    """Compare two runs, given as folders, `Run`s or `Trainer`s, on `count` real and as many fake samples."""
    return Arena(data, count, seed).gmam(as_run(run_a), as_run(run_b))


def has_gmam(config: Config) -> bool:
    return OBJECTIVES[config.objective].is_log_loss


class Arena:
    """Holds the real samples and the seed that every term shares, and what has been computed from them."""

    def __init__(self, data: Source | Reading, count: int, seed: int) -> None:
        self._data = Reading.of(data)
        self._count, self._seed = integer(1).check("count", count), SEED.check("seed", seed)
        self._real: dict[tuple[int, ...], Tensor] = {}
        self._fakes: dict[Run, Tensor] = {}  # of the last generator alone, since they are large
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
        if (judge, maker) not in self._aggregates:
            with deterministic_mode(judge.device), torch.no_grad():
                if judge not in self._real_logits:
                    self._real_logits[judge] = _logits(judge, self._real_for(judge))
                fake = _logits(judge, _fitted(self._fakes_of(maker), judge.spec.shape))
            if not (fake.isfinite().all() and self._real_logits[judge].isfinite().all()):
                raise DivergenceError("a run's networks, when GMAM evaluates them", maker.steps)
            self._aggregates[judge, maker] = max(-_aggregate(judge, self._real_logits[judge], fake), MAGNITUDE_FLOOR)
        return self._aggregates[judge, maker]

    def _real_for(self, run: Run) -> Tensor:
        shape = run.spec.shape
        if shape not in self._real:
            samples = load_samples(self._data, shape, len(run.spec.own_networks) == 2, converts=True)
            with seeded(self._seed, CPU):
                chosen = samples[torch.randperm(len(samples))[: self._count]]
            self._real[shape] = as_network_input(chosen)
        return self._real[shape]

    def _fakes_of(self, run: Run) -> Tensor:
        if run not in self._fakes:
            generator = run.generator(ema=False).to(run.device)
            with seeded(self._seed, run.device):
                latents = 2 * torch.rand(self._count, run.config.latent_dim) - 1
                self._fakes = {run: torch.cat([generator(z.to(run.device)).cpu() for z in latents.split(_AT_ONCE)])}
        return self._fakes[run]


def _fitted(fakes: Tensor, shape: tuple[int, ...]) -> Tensor:
    made = tuple(fakes.shape[1:])
    if made == shape:
        return fakes
    if not (is_image_shape(made) and is_image_shape(shape) and made[0] == shape[0]):
        raise RunError(f"runs whose samples have shapes {made} and {shape} cannot be compared")
    return interpolate(fakes, shape[1:], mode="bicubic", antialias=True).clamp_(-1, 1)


def _logits(run: Run, samples: Tensor) -> Tensor:
    """float64 [N, count], without dropout."""
    networks = [network.to(run.device) for network in run.discriminators()]
    parts = (part.to(run.device) for part in samples.split(_AT_ONCE))
    logits = [
        torch.stack([network(part.clone(memory_format=torch.contiguous_format)).flatten() for network in networks])
        for part in parts
    ]
    return torch.cat(logits, 1).cpu().double()


def _aggregate(run: Run, real: Tensor, fake: Tensor) -> float:
    plain_mean: dict[str, Any] = {"aggregate": "arithmetic", "lam": 0} if run.config.aggregate == "hypervolume" else {}
    game = replace(run.spec, config=replace(run.config, objective="minimax", **plain_mean)).new_game(real)
    copy_into(booster_state(game.booster), run.state)
    return float(game.outcome(real, fake, game.values(real, fake), run.state[RAW_LAM].double()).aggregate)
