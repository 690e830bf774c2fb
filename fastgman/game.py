"""From logits to what each player optimises."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from . import formulas
from .config import Config
from .objectives import OBJECTIVES

INITIAL_RAW_LAM = -2.0  # Λ, of λ = softplus(Λ)


class Stats(NamedTuple):
    """One step's game, before its update. These are tensors on the training device: reading one waits for it."""

    values: Tensor  # [N] V_i, which discriminator i maximises
    losses: Tensor  # [N] L_i, the generator's loss against discriminator i
    aggregate: Tensor  # [] F, the aggregate of the losses
    lam: Tensor  # [] λ; infinite under "max"


def play(
    config: Config,
    real: Tensor,
    fake: Tensor,
    raw_lam: Tensor,
    log_loss: Callable[[Tensor, bool, float], Tensor] = formulas.log_loss,
    soft_mean: Callable[[Tensor, Tensor, str], Tensor] = formulas.soft_mean,
) -> tuple[Stats, Tensor]:
    """Score real and fake logits [N, B]. Returns the differentiable stats, and what the generator minimises."""

    def squashed(logits: Tensor, is_real: bool) -> Tensor:
        return log_loss(logits, is_real, config.epsilon)

    objective = OBJECTIVES[config.objective]
    values = objective.value(real, fake, squashed)
    losses = objective.loss(real, fake, squashed) if objective.loss else values
    if config.aggregate == "max":
        lam, aggregate = values.new_full((), torch.inf), losses.amax()
    else:
        lam = torch.nn.functional.softplus(raw_lam) if config.learns_lam else values.new_full((), float(config.lam))
        aggregate = soft_mean(losses, lam, config.aggregate)
    generator_loss = aggregate - config.lam_reward * lam if config.learns_lam else aggregate
    return Stats(values, losses, aggregate, lam), generator_loss
