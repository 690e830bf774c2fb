"""From logits to what each player optimises."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from ..config.settings import MEANS, Config
from . import formulas
from .boosting import Booster
from .objectives import OBJECTIVES
from .penalties import PENALTIES

INITIAL_RAW_LAM = -2.0  # Λ, of λ = softplus(Λ)
NADIR_SLACK, NADIR_MARGIN = 1.5, 1e-8


class Stats(NamedTuple):
    """A step's game as the generator met it. These are tensors on the training device: reading one waits for it."""

    values: Tensor  # [N] V_i, which discriminator i maximises
    losses: Tensor  # [N] L_i, the generator's loss against discriminator i
    aggregate: Tensor  # [] F, the aggregate of the losses
    lam: Tensor  # [] λ, or 0 if the aggregate has none
    weights: Tensor  # [N] each discriminator's share in F; under "f-boost", its α
    signal: Tensor  # [] Σ |∂F/∂logit| over the fakes: about 0.5 in an even game, and 0 in a saturated one
    fake_mean: Tensor  # [] the mean of the generator's samples
    penalties: Tensor  # [N] what each discriminator paid in its last update, weight included

    @classmethod
    def unpacked(cls, rows: Tensor) -> Self:
        """Views of rows [..., 4N + 4], in which the fields lie end to end."""
        count = rows.shape[-1] // 4 - 1
        values, losses, scalars, weights, more, penalties = rows.split([count, count, 2, count, 2, count], -1)
        return cls(values, losses, scalars[..., 0], scalars[..., 1], weights, more[..., 0], more[..., 1], penalties)

    def packed(self) -> Tensor:
        return torch.cat([field.detach().flatten() for field in self])


class Game:
    """The method's formulas under one config. Methods take real and fake logits [N, B], and are differentiable."""

    def __init__(self, config: Config, like: Tensor) -> None:
        """`like` gives the device and dtype of the booster's state."""
        self.config, self._objective = config, OBJECTIVES[config.objective]
        alpha, log_v = like.new_zeros(config.discriminators), like.new_zeros(config.discriminators)
        self.booster = Booster(alpha, log_v, config.epsilon) if config.boosts else None

    def values(self, real: Tensor, fake: Tensor) -> Tensor:
        return self._objective.value(real, fake, self._squashed)

    def critic_loss(self, real: Tensor, fake: Tensor, values: Tensor) -> Tensor:
        """The sum of the discriminators' losses before penalties. Each depends on its own logits alone."""
        if (booster := self.booster) is None:
            return -values.sum()

        def weighted(logits: Tensor, is_real: bool) -> Tensor:
            each = self._squashed(logits.reshape(-1, 1), is_real).view(logits.shape)
            return (booster.example_weights(logits, is_real) * each).mean(-1)

        return -self._objective.value(real, fake, weighted).sum()

    def generator_loss(
        self, real: Tensor, fake: Tensor, values: Tensor, raw_lam: Tensor
    ) -> tuple[Tensor, tuple[Tensor, Tensor, Tensor]]:
        """What the generator and Λ minimise, and its parts: L [N], F and λ."""
        config, objective = self.config, self._objective
        losses = objective.loss(real, fake, self._squashed) if objective.loss else values
        fixed = float(config.lam) if config.aggregate in MEANS and not config.learns_lam else 0.0
        lam = torch.nn.functional.softplus(raw_lam) if config.learns_lam else values.new_full((), fixed)
        if config.aggregate in MEANS:
            aggregate = formulas.soft_mean(losses, lam, config.aggregate)
        elif config.aggregate == "hypervolume":
            aggregate = -(_nadir(losses) - losses).log().sum()
        elif config.aggregate == "f-boost" and self.booster:
            boosted = self.booster.logits(real), self.booster.logits(fake)
            aggregate = (objective.loss or objective.value)(*boosted, self._squashed)[0]
        else:
            aggregate = losses.amax()
        return aggregate - config.lam_reward * lam if config.learns_lam else aggregate, (losses, aggregate, lam)

    @torch.no_grad()
    def stats(
        self, values: Tensor, parts: tuple[Tensor, Tensor, Tensor], g: Tensor, fake: Tensor, penalties: Tensor
    ) -> Stats:
        """From the parts of the generator's loss, g = ∂F/∂(fake logit), and the fake samples."""
        losses, aggregate, lam = parts
        if self.config.aggregate in MEANS:
            weights = torch.softmax(lam * (losses - losses.amax()), 0)
        elif self.config.aggregate == "f-boost" and self.booster:
            weights = self.booster.alpha
        else:
            shares = 1 / (_nadir(losses) - losses) if self.config.aggregate == "hypervolume" else losses == aggregate
            weights = shares / shares.sum(dtype=losses.dtype)
        return Stats(values, losses, aggregate, lam, weights, torch.linalg.vector_norm(g, 1), fake.mean(), penalties)

    def _squashed(self, logits: Tensor, real: bool) -> Tensor:
        return formulas.log_loss(logits, real, self.config.epsilon)


def _nadir(losses: Tensor) -> Tensor:
    return NADIR_SLACK * losses.detach().amax() + NADIR_MARGIN


def penalty_weight_of(config: Config) -> float:
    assert config.penalty
    return PENALTIES[config.penalty].usual_weight if config.penalty_weight == "auto" else float(config.penalty_weight)


def penalties_of(config: Config, squares: Tensor) -> Tensor:
    """Squared norms of ∂logit/∂image on the penalised blocks [N, S, B] -> [N], weight included."""
    assert config.penalty
    return penalty_weight_of(config) * PENALTIES[config.penalty].cost(squares).mean(-1).sum(-1)
