"""The objectives, one row each. Rows use tensor methods alone, so Config can read the table without torch."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor

    # (logits [N, B], real) -> [N]: the squashed log-loss at the run's ε
    LogLoss = Callable[[Tensor, bool], Tensor]
    # (real logits r [N, B], fake logits f [N, B], log-loss) -> [N]
    Formula = Callable[[Tensor, Tensor, LogLoss], Tensor]


class Objective(NamedTuple):
    value: Formula  # V_i, which discriminator i maximises
    loss: Formula | None = None  # L_i, whose aggregate the generator minimises; None means V_i
    sign: int = 0  # of every L_i, or 0 if it can have either

    @property
    def is_log_loss(self) -> bool:
        return self.value is _log_likelihood


def _log_likelihood(r: Tensor, f: Tensor, log_loss: LogLoss) -> Tensor:
    return -(log_loss(r, True) + log_loss(f, False))


OBJECTIVES = {
    "minimax": Objective(_log_likelihood, sign=-1),
    "nonsaturating": Objective(_log_likelihood, lambda r, f, log_loss: log_loss(f, True), sign=1),
    "wasserstein": Objective(lambda r, f, _: (r - f).mean(-1)),
    "hinge": Objective(lambda r, f, _: -((1 - r).relu() + (1 + f).relu()).mean(-1), lambda r, f, _: -f.mean(-1)),
    "least-squares": Objective(
        lambda r, f, _: -((r - 1).square() + f.square()).mean(-1), lambda r, f, _: (f - 1).square().mean(-1), sign=1
    ),
    # The variational bound E T - E f*(T) on an f-divergence.
    "kl": Objective(lambda r, f, _: (r - (f - 1).exp()).mean(-1)),
    "reverse-kl": Objective(lambda r, f, _: (1 - f - (-r).exp()).mean(-1)),
    "pearson": Objective(lambda r, f, _: (r - f.square() / 4 - f).mean(-1)),
    "hellinger": Objective(lambda r, f, _: -((-r).expm1() + f.expm1()).mean(-1)),
}
