"""What to train. Each setting is declared once, here: its default, its rule and its help."""

from dataclasses import dataclass, field, fields
from typing import Any, Self

from ..errors import SettingError
from ..method.aggregates import AGGREGATES
from ..method.objectives import OBJECTIVES
from ..method.penalties import PENALTIES
from .presets import stacked
from .rules import FLAG, OFF, SEED, Rule, check_names, integer, number, one_of, pair

IMAGE_SIZES = (16, 32, 64, 128, 256)
METRICS = ("auto", "inception", "classifier")
METRIC = one_of(*METRICS) | Rule("'timm:NAME'", lambda value: str(value).startswith("timm:") and value != "timm:")
TRAINING_COUNT = 2000  # images in each evaluation during training
BACKENDS = ("auto", "triton", "torch", "reference")
EPSILON = number(below=0.5)
_FRACTION = number(below=1)
# A checkpoint notes which edition of the defaults its run began under. Here is all in which each earlier
# edition differs from today's.
FORMER_DEFAULTS: dict[int, dict[str, Any]] = {
    1: {"penalty": None, "lr": 1e-3, "discriminator_lr": None, "betas": (0.0, 0.99)},
}
DEFAULTS_EDITION = len(FORMER_DEFAULTS) + 1


def _setting(default: Any, rule: Rule, meaning: str) -> Any:
    return field(default=default, metadata={"rule": rule, "meaning": meaning})


@dataclass(frozen=True, kw_only=True)
class Config:
    """The settings of a run: frozen, and checked when built. The default is GMAN* with five discriminators."""

    discriminators: int = _setting(5, integer(1), "How many discriminators, N")
    batch_size: int = _setting(20, integer(1), "Real images, and as many fakes, for each discriminator in a step")
    split_batch: bool = _setting(True, FLAG, "Give each discriminator its own images; otherwise all see one batch")
    image_size: int | None = _setting(None, one_of(*IMAGE_SIZES) | OFF, "Image side; None takes it from the data")
    width: int = _setting(128, integer(16, multiple_of=16), "Channels of the 4×4 layer in both networks")
    latent_dim: int = _setting(100, integer(1), "Length of a latent vector")
    diverse: bool = _setting(False, FLAG, "Use the paper's mix of shapes: base, shallower, half and quarter width")
    dropout: float | tuple[float, float] | None = _setting(
        None, _FRACTION | pair(_FRACTION) | OFF, "The discriminators' dropout: one rate, or a range to spread over them"
    )
    slope: float = _setting(0.2, _FRACTION, "Negative slope of the discriminators' leaky ReLU")
    init: str = _setting("he", one_of("he", "normal"), "The discriminators' first weights: He's, or deviation 0.02")
    objective: str = _setting("minimax", one_of(*OBJECTIVES), "What each discriminator and the generator optimise")
    epsilon: float = _setting(0.01, EPSILON, "The squashed sigmoid stays within [ε, 1 - ε]")
    aggregate: str = _setting("arithmetic", one_of(*AGGREGATES), "How the N losses become the generator's loss F")
    lam: float | str = _setting("learned", number() | one_of("learned"), "λ of the soft mean: 0 is the plain mean")
    lam_reward: float = _setting(0.001, number(), "With a learned λ the generator minimises F - lam_reward·λ")
    penalty: str | None = _setting(
        "auto",
        one_of("auto", *PENALTIES) | OFF,
        "A penalty on the discriminators' input gradients; auto is r1 for the built-in ones on the log-loss, else none",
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
    precision: str = _setting(
        "auto", one_of("auto", "bf16", "fp32"), "The engine's arithmetic; auto is bf16 where the hardware has it"
    )
    seed: int = _setting(0, SEED, "Decides the first weights, the latents, dropout and the order of the images")

    def __new__(cls, **settings: Any) -> Self:
        check_names("setting", settings, [setting.name for setting in fields(cls)])
        config = super().__new__(cls)
        # dataclasses.replace names every setting, which says nothing of what the user chose.
        vars(config)["_named"] = frozenset(settings if len(settings) < len(fields(cls)) else ())
        return config

    def __post_init__(self) -> None:
        for setting in fields(self):
            value = setting.metadata["rule"].check(setting.name, getattr(self, setting.name))
            object.__setattr__(self, setting.name, value)
        self._check_pairing()

    def _check_pairing(self) -> None:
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

    def is_default(self, name: str) -> bool:
        """Whether a setting was left alone."""
        return name not in vars(self)["_named"] and getattr(self, name) == getattr(Config, name)

    @property
    def has_lam(self) -> bool:
        """Whether the aggregate takes a λ."""
        return AGGREGATES[self.aggregate].has_lam

    @property
    def learns_lam(self) -> bool:
        """Whether λ trains with the generator."""
        return self.lam == "learned" and self.has_lam

    @property
    def boosts(self) -> bool:
        """Whether the discriminators train by AdaBoost.OL."""
        return AGGREGATES[self.aggregate].boosts

    @property
    def batches(self) -> int:
        """How many batches an update takes. Boosting compares discriminators image by image, so it shares one."""
        return self.discriminators if self.split_batch and not self.boosts else 1

    @property
    def images_per_step(self) -> int:
        """M: how many real images, and how many latents, one update of the discriminators takes."""
        return self.batches * self.batch_size
