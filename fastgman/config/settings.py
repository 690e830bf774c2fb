"""What to train. Each setting is declared once, here: its default, its rule and its help."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Self

from ..errors import SettingError
from ..method.aggregates import AGGREGATES
from ..method.objectives import OBJECTIVES
from ..method.penalties import PENALTIES
from ..method.tables import Table
from .presets import stacked
from .rules import FLAG, OFF, REAL_NUMBER, SEED, Rule, check_names, integer, number, one_of, pair, some_of
from .schedules import SCHEDULED, checked_schedule
from .sizes import IMAGE_SIZE

METRICS = ("auto", "inception", "classifier")
METRIC = one_of(*METRICS) | Rule("'timm:NAME'", lambda value: str(value).startswith("timm:") and value != "timm:")
TRAINING_COUNT = 2000  # images in each evaluation during training
AUGMENTATIONS = ("translation", "cutout", "colour")
BACKENDS = ("auto", "triton", "torch", "reference")
EPSILON = number(below=0.5)
_FRACTION = number(below=1)


class _SavedName(str):
    """An objective or an aggregate that a checkpoint names, and that need not be registered for sampling."""


def _name_in(table: Table[Any]) -> Rule:
    return Rule(
        f"{one_of(*table.built_in).allowed}, or a name given to register_{table.kind}",
        lambda name: isinstance(name, _SavedName) or (isinstance(name, str) and name in table),
    )


def _setting(default: Any, rule: Rule, meaning: str) -> Any:
    return field(default=default, metadata={"rule": rule, "meaning": meaning})


@dataclass(frozen=True, kw_only=True)
class Config:
    """The settings of a run: frozen, and checked when built. The default is GMAN* with five discriminators."""

    discriminators: int = _setting(5, integer(1), "How many discriminators, N")
    batch_size: int = _setting(20, integer(1), "Real images, and as many fakes, for each discriminator in a step")
    split_batch: bool = _setting(True, FLAG, "Give each discriminator its own images; otherwise all see one batch")
    image_size: int | tuple[int, int] | None = _setting(
        None, IMAGE_SIZE | OFF, "The images' side, or height and width; None suits the data"
    )
    conditional: bool = _setting(
        False, FLAG, "Learn each of the data's classes, so that a sample's class can be chosen"
    )
    augment: tuple[str, ...] = _setting(
        (), some_of(*AUGMENTATIONS) | OFF, "Random changes to all that the discriminators see, drawn for each of them"
    )
    mirror: bool = _setting(False, FLAG, "Flip half of the real images left to right, anew in each epoch")
    width: int = _setting(128, integer(16, multiple_of=16), "Channels of the smallest map in both networks")
    min_width: int = _setting(4, integer(4), "Halving the channels from layer to layer stops here")
    latent_dim: int = _setting(100, integer(1), "Length of a latent vector")
    diverse: bool = _setting(False, FLAG, "Use the paper's mix of shapes: base, shallower, half and quarter width")
    dropout: float | tuple[float, float] | None = _setting(
        None, _FRACTION | pair(_FRACTION) | OFF, "The discriminators' dropout: one rate, or a range to spread over them"
    )
    slope: float = _setting(0.2, _FRACTION, "Negative slope of the discriminators' leaky ReLU")
    init: str = _setting("he", one_of("he", "normal"), "The discriminators' first weights: He's, or deviation 0.02")
    objective: str = _setting("minimax", _name_in(OBJECTIVES), "What each discriminator and the generator optimise")
    epsilon: float = _setting(0.01, EPSILON, "The squashed sigmoid stays within [ε, 1 - ε]")
    aggregate: str = _setting("arithmetic", _name_in(AGGREGATES), "How the N losses become the generator's loss F")
    lam: float | str = _setting(
        "learned",
        REAL_NUMBER | one_of("learned"),
        "λ of the soft mean: 0 is the plain mean, and below 0 leans toward the weakest discriminator",
    )
    lam_init: float = _setting(0.126928, number(zero=False), "Where a learned λ starts; the default is softplus(-2)")
    lam_lr: float | None = _setting(None, number(zero=False) | OFF, "The rate at which λ is learned; None is lr")
    lam_reward: float = _setting(0.001, number(), "With a learned λ the generator minimises F - lam_reward·λ")
    penalty: str | None = _setting(
        "auto",
        one_of("auto", *PENALTIES) | OFF,
        "A penalty on the discriminators' input gradients; auto is the objective's usual one for the built-in ones",
    )
    penalty_weight: float | str = _setting(
        "auto", number() | one_of("auto"), "auto is 10 for gp and 0.1 for the others"
    )
    clip: float | None = _setting(None, number(zero=False) | OFF, "Clamp the discriminators' weights to [-clip, clip]")
    update: str = _setting(
        "simultaneous",
        one_of("simultaneous", "alternating"),
        "Whether the generator meets the discriminators before or after their update",
    )
    critic_steps: int = _setting(1, integer(1), "Updates of the discriminators in a step, each on a new batch")
    lr: float = _setting(3e-3, number(zero=False), "Adam's rate")
    discriminator_lr: float | str | None = _setting(
        "auto",
        number(zero=False) | one_of("auto") | OFF,
        "The discriminators' rate; auto is a third of lr, and None is lr",
    )
    betas: tuple[float, float] = _setting((0.0, 0.9), pair(_FRACTION), "Adam's decay rates")
    ema: float | None = _setting(
        0.05, number(zero=False) | OFF, "Half-life of the averaged generator, as a share of the steps so far"
    )
    schedule: Mapping[str, Any] | None = _setting(
        None,
        Rule(
            f"a mapping from any of {', '.join(SCHEDULED)} to (step, value) pairs",
            lambda value: isinstance(value, Mapping),
        )
        | OFF,
        "Settings that follow straight lines between the given steps, and are flat outside them",
    )
    precision: str = _setting(
        "auto", one_of("auto", "bf16", "fp32"), "The engine's arithmetic; auto is bf16 where the hardware has it"
    )
    seed: int = _setting(0, SEED, "Decides the first weights, the latents, dropout and the order of the images")

    def __new__(cls, **settings: Any) -> Self:
        check_names("setting", settings, [setting.name for setting in fields(cls)])
        return super().__new__(cls)

    def __post_init__(self) -> None:
        for setting in fields(self):
            value = setting.metadata["rule"].check(setting.name, getattr(self, setting.name))
            object.__setattr__(self, setting.name, value)
        # Settings that mean the same compare equal.
        augment = (self.augment,) if isinstance(self.augment, str) else self.augment or ()
        object.__setattr__(self, "augment", tuple(kind for kind in AUGMENTATIONS if kind in augment))
        object.__setattr__(self, "schedule", checked_schedule(self.schedule) if self.schedule else None)
        self._check_pairing()

    def _check_pairing(self) -> None:
        if self.aggregate not in AGGREGATES or self.objective not in OBJECTIVES:
            return
        needs = AGGREGATES[self.aggregate].needs
        if needs and not needs.met_by(OBJECTIVES[self.objective]):
            fitting = " or ".join(repr(name) for name, row in OBJECTIVES.items() if needs.met_by(row))
            raise SettingError(
                f"aggregate={self.aggregate!r} needs {needs.description}, which objective={self.objective!r} does not "
                f"give; use it with {fitting}"
            )

    @classmethod
    def preset(cls, *names: str, **settings: Any) -> Self:
        """Stack presets from left to right on the defaults, then the keywords."""
        return cls(**(stacked(*names) | settings))

    @classmethod
    def from_saved(cls, settings: Mapping[str, Any]) -> Self:
        """The config in a run's `config.json`. Its objective and aggregate need not be registered until it trains."""
        tables: dict[str, Table[Any]] = {"objective": OBJECTIVES, "aggregate": AGGREGATES}
        unknown = [kind for kind, table in tables.items() if kind in settings and settings[kind] not in table]
        return cls(**{**settings, **{kind: _SavedName(settings[kind]) for kind in unknown}})

    @property
    def has_own_formula(self) -> bool:
        """Whether the objective or the aggregate is a registered one."""
        return self.objective not in OBJECTIVES.built_in or self.aggregate not in AGGREGATES.built_in

    @property
    def has_lam(self) -> bool:
        """Whether the aggregate takes a λ."""
        return self.aggregate not in AGGREGATES or AGGREGATES[self.aggregate].has_lam

    @property
    def learns_lam(self) -> bool:
        """Whether λ trains with the generator. A schedule overrides that, and one loss is its own mean at any λ."""
        scheduled = "lam" in (self.schedule or ())
        return self.lam == "learned" and self.has_lam and not scheduled and self.discriminators > 1

    @property
    def boosts(self) -> bool:
        """Whether the discriminators train by AdaBoost.OL."""
        return self.aggregate in AGGREGATES and AGGREGATES[self.aggregate].boosts

    @property
    def batches(self) -> int:
        """How many batches an update takes. Boosting compares discriminators image by image, so it shares one."""
        return self.discriminators if self.split_batch and not self.boosts else 1

    @property
    def images_per_step(self) -> int:
        """M: how many real images, and how many latents, one update of the discriminators takes."""
        return self.batches * self.batch_size
