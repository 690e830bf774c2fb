"""The objectives, one row each. Rows use tensor methods alone, so Config can read the table without torch."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from ..errors import SettingError
from .tables import Table

if TYPE_CHECKING:
    from torch import Tensor

    # (logits [N, B], real) -> [N]: the squashed log-loss at the run's ε
    LogLoss = Callable[[Tensor, bool], Tensor]
    # (real logits r [N, B], fake logits f [N, B], log-loss) -> [N]
    Formula = Callable[[Tensor, Tensor, LogLoss], Tensor]


@dataclass(frozen=True)
class Objective:
    name: str
    value: Formula = field(repr=False)  # V_i, which discriminator i maximises
    loss: Formula | None = field(default=None, repr=False)  # L_i, which the generator minimises; None means V_i
    sign: int = 0  # of every L_i, or 0 if it can have either
    boundary: float | None = 0.0  # the logit at which real and fake are equally likely; None if any offset will do
    usual_penalty: str | None = None  # what penalty="auto" gives the built-in discriminators

    @property
    def is_log_loss(self) -> bool:
        return self.value is _log_likelihood


def _log_likelihood(r: Tensor, f: Tensor, log_loss: LogLoss) -> Tensor:
    return -(log_loss(r, True) + log_loss(f, False))


_ROWS = (
    Objective("minimax", _log_likelihood, sign=-1, usual_penalty="r1"),
    Objective("nonsaturating", _log_likelihood, lambda r, f, log_loss: log_loss(f, True), sign=1, usual_penalty="r1"),
    Objective("wasserstein", lambda r, f, _: (r - f).mean(-1), boundary=None),
    Objective("hinge", lambda r, f, _: -((1 - r).relu() + (1 + f).relu()).mean(-1), lambda r, f, _: -f.mean(-1)),
    Objective(
        "least-squares",
        lambda r, f, _: -((r - 1).square() + f.square()).mean(-1),
        lambda r, f, _: (f - 1).square().mean(-1),
        sign=1,
        boundary=0.5,
    ),
    Objective(
        "relativistic",
        lambda r, f, log_loss: -log_loss(r - f, True),
        lambda r, f, log_loss: log_loss(f - r, True),
        sign=1,
        boundary=None,
        usual_penalty="r1+r2",
    ),
    # The variational bound E T - E f*(T) on an f-divergence.
    Objective("kl", lambda r, f, _: (r - (f - 1).exp()).mean(-1), boundary=1.0),
    Objective("reverse-kl", lambda r, f, _: (1 - f - (-r).exp()).mean(-1)),
    Objective("pearson", lambda r, f, _: (r - f.square() / 4 - f).mean(-1)),
    Objective("hellinger", lambda r, f, _: -((-r).expm1() + f.expm1()).mean(-1)),
)
OBJECTIVES = Table("objective", _ROWS)


def register_objective(
    name: str,
    value: Callable[[Tensor, Tensor], Tensor],
    loss: Callable[[Tensor, Tensor], Tensor] | None = None,
    *,
    sign: int = 0,
) -> None:
    """Make `Config(objective=name)` train on your own formulas, which are differentiable torch functions.

    A checkpoint holds only the name, so register it in every process that trains the run, and keep no state in it.

    Args:
        name: any but a built-in objective's.
        value: from real and fake logits [N, B] to V [N], which each discriminator maximises. If a value reads other
            discriminators' logits too, they all maximise the sum. On several ranks, B spans all of them.
        loss: from the same logits to the generator's losses L [N]. By default L is V.
        sign: 1 if L is always positive, or -1 if always negative. Some aggregates need to know that.
    """
    if sign not in (-1, 0, 1):
        raise SettingError(f"sign must be -1, 0 or 1; got {sign!r}")
    row = Objective(name, _as_formula(value), None if loss is None else _as_formula(loss), sign, boundary=None)
    OBJECTIVES.register(row, value, value if loss is None else loss)


def _as_formula(function: Callable[[Tensor, Tensor], Tensor]) -> Formula:
    """The step's logits are strided views, on which a user's `view()` would fail."""
    return lambda r, f, _: function(r.contiguous(), f.contiguous())
