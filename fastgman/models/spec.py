"""A run, resolved: this is the one place that says what each "auto" means."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from math import expm1, log, prod
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from ..config.schedules import Points
from ..config.settings import Config
from ..errors import SettingError
from ..method.aggregates import AGGREGATES
from ..method.boosting import Booster
from ..method.game import Game
from ..method.objectives import OBJECTIVES
from ..method.penalties import PENALTIES, WeightedPenalty
from ..method.probes import checked_game
from ..utils.devices import has_bf16
from .layers import DIVERSE_SHAPES, LEAST_SIDE, Family, Layer, layers_for, rounded_rate

_AUTO_RATE_DIVISOR = 3  # discriminator_lr="auto" is lr over this
_MOST_PIXELS_AT_FULL_RATE = 7 * 7  # of the map that a discriminator's head reads


class AdamSpec(NamedTuple):
    lr: float | Tensor  # a tensor [] when the device computes it from a schedule
    betas: tuple[float, float]
    clip: float | None = None  # the weights are clamped to ±clip after each update
    ema: float | None = None  # the half-life of their running average, as a share of the steps so far


class StepSpec(NamedTuple):
    """The formulas and the rates of a step."""

    game: Game
    penalty: WeightedPenalty | None
    generator_adam: AdamSpec
    discriminator_adam: AdamSpec
    lam_adam: AdamSpec | None  # None where Λ shares the generator's Adam
    head_adam: AdamSpec | None  # None where the discriminators' heads share the Adam of their other layers

    def with_scheduled(self, values: Mapping[str, float | Tensor]) -> Self:
        """With these values of the scheduled settings."""

        def at_rate(adam: AdamSpec, rate: str) -> AdamSpec:
            return adam._replace(lr=values.get(rate, adam.lr))

        game, penalty = self.game, self.penalty
        return self._replace(
            game=game._replace(lam=values.get("lam", game.lam)),
            penalty=penalty._replace(weight=values.get("penalty_weight", penalty.weight)) if penalty else None,
            generator_adam=at_rate(self.generator_adam, "lr"),
            discriminator_adam=at_rate(self.discriminator_adam, "discriminator_lr"),
            head_adam=at_rate(self.head_adam, "head_lr") if self.head_adam else None,
        )


class Absent(nn.ModuleList):
    """Stands for a user's own network that a saved run was opened without."""


@dataclass(frozen=True)
class RunSpec:
    """A config applied to samples of one shape, with any networks of the user's in place of the built-in ones."""

    config: Config
    shape: tuple[int, ...]  # of one sample: [C, H, W] unless both networks are the user's
    pixels: bool = True  # whether the data are uint8, which the networks see as [-1, 1]
    generator: nn.Module | None = None
    discriminators: nn.ModuleList | None = None
    classes: tuple[str, ...] = ()  # their names, if the run is conditional
    class_counts: tuple[int, ...] = ()  # how many of the training samples each class has

    def __post_init__(self) -> None:
        config = self.config
        if config.penalty == "auto":  # users' modules may have no second derivative
            penalty = OBJECTIVES[config.objective].usual_penalty if self.discriminators is None else None
            object.__setattr__(self, "config", replace(config, penalty=penalty))
        if (config.augment or config.mirror) and len(self.shape) != 3:
            setting = "augment" if config.augment else "mirror"
            raise SettingError(f"{setting} needs samples of shape [C, H, W], and these have shape {list(self.shape)}")
        if config.conditional and not self.classes:
            raise SettingError("conditional=True needs data with labels")

    @property
    def channels(self) -> int:
        return self.shape[0]

    @property
    def size(self) -> tuple[int, int]:
        return self.shape[1], self.shape[2]

    @property
    def own_networks(self) -> dict[str, nn.Module]:
        networks = {"generator": self.generator, "discriminators": self.discriminators}
        return {name: network for name, network in networks.items() if network is not None}

    @property
    def runs_user_code(self) -> bool:
        """Whether a step may draw from the global generators."""
        return bool(self.own_networks) or self.config.has_own_formula

    def compute_dtype(self, device: torch.device) -> torch.dtype:
        """bf16 holds as many digits as a pixel has, and too few for data in general."""
        precision = self.config.precision
        bf16 = precision == "bf16" or (precision == "auto" and self.pixels and has_bf16(device))
        return torch.bfloat16 if bf16 else torch.float32

    @cached_property
    def generator_layers(self) -> tuple[Layer, ...]:
        """From the first map to the image."""
        return layers_for(self.shape, self.config.width, self.config.min_width)[::-1]

    @cached_property
    def families(self) -> tuple[Family, ...]:
        if self.discriminators is not None:
            return ()
        config, families = self.config, []
        shapes = DIVERSE_SHAPES[: config.discriminators if config.diverse else 1]
        for first, (left_out, divisor) in enumerate(shapes):
            layers = layers_for(self.shape, config.width // divisor, config.min_width)
            families.append(Family(range(first, config.discriminators, len(shapes)), layers[: len(layers) - left_out]))
        return tuple(families)

    def discriminator_layers(self, index: int) -> tuple[Layer, ...]:
        """From the image to the map that the linear head reads."""
        return self.families[index % len(self.families)].layers

    @cached_property
    def dropout_rates(self) -> tuple[float, ...]:
        """One for each discriminator, spread evenly over the range. A lone discriminator gets its middle."""
        dropout, count = self.config.dropout or 0.0, self.config.discriminators
        first, last = dropout if isinstance(dropout, tuple) else (dropout, dropout)
        rates = [first + (last - first) * (index / (count - 1) if count > 1 else 0.5) for index in range(count)]
        return tuple(map(rounded_rate, rates))

    @cached_property
    def penalty(self) -> WeightedPenalty | None:
        if self.config.penalty is None:
            return None
        kind, weight = PENALTIES[self.config.penalty], self.config.penalty_weight
        return WeightedPenalty(kind, kind.usual_weight if weight == "auto" else float(weight))

    @cached_property
    def discriminator_adam(self) -> AdamSpec:
        return AdamSpec(self._discriminator_lr(self.config.lr), self.config.betas, clip=self.config.clip)

    @cached_property
    def head_lr_scale(self) -> float:
        """The rate of the built-in discriminators' heads, as a share of the rate of their other layers.

        Adam moves each weight by about its rate, so a logit moves in proportion to the pixels that its head reads.
        At the full rate, the head of a map much larger than 4×4 saturates within a few steps and does not recover.
        """
        if self.discriminators is not None:
            return 1.0
        pixels = prod(self.generator_layers[0].lo_res_size)
        return 1.0 if pixels <= _MOST_PIXELS_AT_FULL_RATE else LEAST_SIDE**2 / pixels

    @property
    def initial_raw_lam(self) -> float:
        """Λ, of λ = softplus(Λ)."""
        return self.config.lam_init + log(-expm1(-self.config.lam_init))

    @cached_property
    def schedule(self) -> dict[str, Points]:
        """Every setting that changes from step to step. A rate that follows `lr` follows its schedule too."""
        config = self.config
        schedule = dict(config.schedule or {})
        if "lr" in schedule and config.discriminator_lr in ("auto", None):
            following = tuple((step, self._discriminator_lr(lr)) for step, lr in schedule["lr"])
            schedule.setdefault("discriminator_lr", following)
        if "discriminator_lr" in schedule and self.head_lr_scale < 1:
            schedule["head_lr"] = tuple((step, lr * self.head_lr_scale) for step, lr in schedule["discriminator_lr"])
        if not config.has_lam:
            schedule.pop("lam", None)
        return schedule

    def scheduled_at(self, steps_done: int) -> dict[str, float]:
        """The scheduled settings in the step that follows so many."""
        return {name: float(np.interp(steps_done, *np.transpose(points))) for name, points in self.schedule.items()}

    def new_booster(self, like: Tensor) -> Booster | None:
        config = self.config
        return Booster.initial(config.discriminators, config.epsilon, like) if config.boosts else None

    def new_game(self, like: Tensor, steps_done: int = 0) -> Game:
        """`like` gives the device and the dtype. A registered objective or aggregate is tried here."""
        config = self.config
        objective, aggregate = OBJECTIVES[config.objective], AGGREGATES[config.aggregate]
        lam = config.lam_init if config.lam == "learned" else float(config.lam)
        lam = self.scheduled_at(steps_done).get("lam", lam) if aggregate.has_lam else 0.0
        booster = self.new_booster(like)
        game = Game(objective, aggregate, config.epsilon, lam, config.learns_lam, config.lam_reward, booster)
        return checked_game(game, config.discriminators, config.batch_size, like)

    def new_step(self, like: Tensor) -> StepSpec:
        config, game = self.config, self.new_game(like)
        head_lr = self.discriminator_adam.lr * self.head_lr_scale
        return StepSpec(
            game,
            self.penalty,
            generator_adam=AdamSpec(config.lr, config.betas, ema=config.ema),
            discriminator_adam=self.discriminator_adam,
            lam_adam=AdamSpec(config.lam_lr, config.betas) if config.lam_lr and game.learns_lam else None,
            head_adam=self.discriminator_adam._replace(lr=head_lr) if self.head_lr_scale < 1 else None,
        )

    def _discriminator_lr(self, lr: float) -> float:
        given = self.config.discriminator_lr
        return lr / _AUTO_RATE_DIVISOR if given == "auto" else float(given or lr)
