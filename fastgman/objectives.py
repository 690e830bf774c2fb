"""The objectives, one row each. Rows use tensor methods alone, so Config can read the table without torch."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor

    # (logits [N, B], real) -> [N]: the squashed log-loss at the run's ε
    LogLoss = Callable[[Tensor, bool], Tensor]
    # (real logits [N, B], fake logits [N, B], log-loss) -> [N]
    Formula = Callable[[Tensor, Tensor, LogLoss], Tensor]


class Objective(NamedTuple):
    value: Formula  # V_i, which discriminator i maximises
    loss: Formula | None = None  # L_i, whose aggregate the generator minimises; None means V_i


def _log_likelihood(real: Tensor, fake: Tensor, log_loss: LogLoss) -> Tensor:
    return -(log_loss(real, True) + log_loss(fake, False))


OBJECTIVES = {
    "minimax": Objective(_log_likelihood),
    "nonsaturating": Objective(_log_likelihood, lambda real, fake, log_loss: log_loss(fake, True)),
}
