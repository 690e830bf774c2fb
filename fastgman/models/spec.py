"""A run, resolved: what each "auto" means, and the layer tables from which modules and engine are built."""

from dataclasses import dataclass, replace
from functools import cached_property
from math import ceil
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..config.settings import Config
from ..method.aggregates import AGGREGATES
from ..method.boosting import Booster
from ..method.game import Game
from ..method.objectives import OBJECTIVES
from ..method.penalties import PENALTIES, WeightedPenalty
from ..utils.devices import has_bf16

BASE_SIDE = 4  # of the generator's first feature map
LEAST_CHANNELS = 4
DROPOUT_LEVELS = 256  # one random byte decides each unit, so rates are multiples of 1/256
NORM_MOMENTUM, NORM_EPS = 0.1, 1e-5

# The paper's mix of discriminators, as (convolutions left out, divisor of the widths).
_SHAPES = ((0, 1), (1, 1), (0, 2), (0, 4))


def rounded_rate(rate: float) -> float:
    """The nearest dropout rate that a byte can give, but neither 0 for a positive rate nor 1."""
    return min(max(round(rate * DROPOUT_LEVELS), 1), DROPOUT_LEVELS - 1) / DROPOUT_LEVELS if rate > 0 else 0.0


class Layer(NamedTuple):
    """A 4×4, stride-2 convolution between a map and one of half its resolution, in either direction."""

    hi_res_channels: int
    lo_res_channels: int
    lo_res_side: int


class Family(NamedTuple):
    """Discriminators of one shape, which the engine runs as one group."""

    members: range
    layers: tuple[Layer, ...]

    @property
    def rows(self) -> slice:
        """Selects the members from a tensor [N, ...] without a copy."""
        return slice(self.members.start, self.members.stop, self.members.step)


class AdamSpec(NamedTuple):
    lr: float
    betas: tuple[float, float]
    clip: float | None = None  # the weights are clamped to ±clip after each update
    ema: float | None = None  # the half-life of their running average, as a share of the steps so far


class Absent(nn.ModuleList):
    """Stands for a user's own network that a saved run was opened without."""


@dataclass(frozen=True)
class RunSpec:
    """A config applied to samples of one shape, with any networks of the user's in place of the built-in ones."""

    config: Config
    shape: tuple[int, ...]  # of one sample: [C, S, S] unless both networks are the user's
    pixels: bool = True  # whether the data are uint8, which the networks see as [-1, 1]
    generator: nn.Module | None = None
    discriminators: nn.ModuleList | None = None

    def __post_init__(self) -> None:
        if self.config.penalty == "auto":  # users' modules may have no second derivative
            penalty = OBJECTIVES[self.config.objective].usual_penalty if self.discriminators is None else None
            object.__setattr__(self, "config", replace(self.config, penalty=penalty))

    @cached_property
    def penalty(self) -> WeightedPenalty | None:
        if self.config.penalty is None:
            return None
        kind, weight = PENALTIES[self.config.penalty], self.config.penalty_weight
        return WeightedPenalty(kind, kind.usual_weight if weight == "auto" else float(weight))

    @cached_property
    def generator_adam(self) -> AdamSpec:
        return AdamSpec(self.config.lr, self.config.betas, ema=self.config.ema)

    @cached_property
    def discriminator_adam(self) -> AdamSpec:
        lr, given = self.config.lr, self.config.discriminator_lr
        return AdamSpec(lr / 3 if given == "auto" else float(given or lr), self.config.betas, clip=self.config.clip)

    def compute_dtype(self, device: torch.device) -> torch.dtype:
        """bf16 holds as many digits as a pixel has, and too few for data in general."""
        precision = self.config.precision
        bf16 = precision == "bf16" or (precision == "auto" and self.pixels and has_bf16(device))
        return torch.bfloat16 if bf16 else torch.float32

    def new_game(self, like: Tensor) -> Game:
        """`like` gives the device and dtype of the booster's state."""
        config = self.config
        return Game(
            OBJECTIVES[config.objective],
            AGGREGATES[config.aggregate],
            config.epsilon,
            lam=float(config.lam) if config.has_lam and not config.learns_lam else 0.0,
            learns_lam=config.learns_lam,
            lam_reward=config.lam_reward,
            booster=Booster.initial(config.discriminators, config.epsilon, like) if config.boosts else None,
        )

    @property
    def channels(self) -> int:
        return self.shape[0]

    @property
    def side(self) -> int:
        return self.shape[1]

    @property
    def own_networks(self) -> dict[str, nn.Module]:
        networks = {"generator": self.generator, "discriminators": self.discriminators}
        return {name: network for name, network in networks.items() if network is not None}

    @cached_property
    def generator_layers(self) -> tuple[Layer, ...]:
        """From the 4×4 map to the image."""
        return self._layers(self.config.width)[::-1]

    @cached_property
    def families(self) -> tuple[Family, ...]:
        if self.discriminators is not None:
            return ()
        count = self.config.discriminators
        shapes = _SHAPES[:count] if self.config.diverse else _SHAPES[:1]
        return tuple(
            Family(range(first, count, len(shapes)), self._layers(self.config.width // divisor)[: -left_out or None])
            for first, (left_out, divisor) in enumerate(shapes)
        )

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

    def _layers(self, width: int) -> tuple[Layer, ...]:
        depth = (self.side // BASE_SIDE).bit_length() - 1
        hidden = [max(LEAST_CHANNELS, ceil(width / 2**halvings)) for halvings in reversed(range(depth))]
        channels = [self.channels, *hidden]
        return tuple(Layer(channels[k], channels[k + 1], self.side >> (k + 1)) for k in range(depth))
