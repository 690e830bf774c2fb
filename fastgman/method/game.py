"""From logits to what each player optimises."""

from typing import NamedTuple

import torch
from torch import Tensor

from .aggregates import MEANS, Aggregate, soft_weights
from .boosting import Booster
from .formulas import log_loss
from .objectives import Objective
from .stats import Stats


class Outcome(NamedTuple):
    """The generator's side of a game."""

    minimised: Tensor  # [] F, less the reward for a learned λ
    aggregate: Tensor  # [] F
    losses: Tensor  # [N]
    lam: Tensor  # []


class Game(NamedTuple):
    """The method's formulas for one run. Methods take real and fake logits [N, B], and are differentiable."""

    objective: Objective
    aggregate: Aggregate
    epsilon: float
    lam: float | Tensor  # unless it is learned; a tensor [] when the device computes it from a schedule
    learns_lam: bool
    lam_reward: float
    booster: Booster | None

    def values(self, real: Tensor, fake: Tensor) -> Tensor:
        return self.objective.value(real, fake, self._log_loss)

    def critic_loss(self, real: Tensor, fake: Tensor, values: Tensor) -> Tensor:
        """The sum of the discriminators' losses before penalties. Each depends on its own logits alone."""
        if (booster := self.booster) is None:
            return -values.sum()

        def weighted_log_loss(logits: Tensor, is_real: bool) -> Tensor:
            each = self._log_loss(logits.reshape(-1, 1), is_real).view(logits.shape)
            return (booster.example_weights(logits, is_real) * each).mean(-1)

        return -self.objective.value(real, fake, weighted_log_loss).sum()

    def losses(self, real: Tensor, fake: Tensor, values: Tensor) -> Tensor:
        return self.objective.loss(real, fake, self._log_loss) if self.objective.loss else values

    def outcome(self, real: Tensor, fake: Tensor, values: Tensor, raw_lam: Tensor) -> Outcome:
        objective, losses = self.objective, self.losses(real, fake, values)
        if not (self.booster and self.aggregate.sees_booster):
            return self.aggregated(losses, raw_lam)
        loss_of = objective.loss or objective.value
        booster_loss = loss_of(self.booster.logits(real), self.booster.logits(fake), self._log_loss)
        return self.aggregated(booster_loss, raw_lam)._replace(losses=losses)

    def aggregated(self, losses: Tensor, raw_lam: Tensor) -> Outcome:
        if self.learns_lam:
            lam = torch.nn.functional.softplus(raw_lam)
        else:
            lam = self.lam if isinstance(self.lam, Tensor) else losses.new_full((), self.lam)
        aggregate = self.aggregate.function(losses, lam)
        minimised = aggregate - self.lam_reward * lam if self.learns_lam else aggregate
        return Outcome(minimised, aggregate, losses, lam)

    def shares(self, outcome: Outcome, d_losses: Tensor) -> Tensor:
        """Each discriminator's share in F [N], given ∂F/∂L."""
        if self.aggregate.name in MEANS:
            return soft_weights(outcome.losses, outcome.lam)
        if self.booster and self.aggregate.sees_booster:
            return self.booster.alpha
        return torch.nn.functional.normalize(d_losses, p=1, dim=0, eps=1e-30)

    @torch.no_grad()
    def stats(
        self,
        real: Tensor,
        fake: Tensor,
        values: Tensor,
        outcome: Outcome,
        d_losses: Tensor,
        d_logits: Tensor,
        samples: Tensor,
        penalties: Tensor,
    ) -> Stats:
        """`d_losses` and `d_logits` are the derivatives of F by the losses and by the fake logits."""
        real_logits, fake_logits = real.mean(1), fake.mean(1)
        boundary = self.objective.boundary
        threshold = (real_logits + fake_logits)[:, None] / 2 if boundary is None else boundary
        # For each pair, how many logits are right less how many are wrong. One on the threshold is neither.
        net_correct = (real - threshold).sign() - (fake - threshold).sign()
        return Stats(
            values=values,
            losses=outcome.losses,
            aggregate=outcome.aggregate,
            lam=outcome.lam,
            weights=self.shares(outcome, d_losses),
            signal=torch.linalg.vector_norm(d_logits, 1),
            fake_mean=samples.mean(),
            penalties=penalties,
            real_logits=real_logits,
            fake_logits=fake_logits,
            accuracy=0.5 + net_correct.mean(1) / 4,
        )

    def _log_loss(self, logits: Tensor, real: bool) -> Tensor:
        return log_loss(logits, real, self.epsilon)
