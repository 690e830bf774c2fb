"""The ways to join N losses into one, a row each. Like the objectives, they use tensor methods alone."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from .objectives import Objective

if TYPE_CHECKING:
    from torch import Tensor

MEANS = ("arithmetic", "geometric", "harmonic")
MAGNITUDE_FLOOR = 1e-12  # with ε = 0 a value can be exactly 0, which has neither a logarithm nor a reciprocal
NADIR_SLACK, NADIR_MARGIN = 1.5, 1e-8


class Requirement(NamedTuple):
    description: str
    met_by: Callable[[Objective], bool]


@dataclass(frozen=True)
class Aggregate:
    name: str
    function: Callable[[Tensor, Tensor], Tensor] = field(repr=False)  # losses [N] and λ [] -> F []
    needs: Requirement | None = field(default=None, repr=False)
    has_lam: bool = False
    boosts: bool = False  # whether the discriminators train by AdaBoost.OL
    sees_booster: bool = False  # whether the function gets the booster's loss [1] in place of the discriminators'


def soft_weights(values: Tensor, lam: Tensor) -> Tensor:
    """softmax(λ·values) along the last axis."""
    return (lam * (values - values.detach().amax(-1, keepdim=True))).softmax(-1)


def soft_mean(values: Tensor, lam: Tensor, kind: str) -> Tensor:
    """[..., N] -> [...]: the mean of the given kind under the weights softmax(λ·values).

    Every term is taken relative to the largest value. Otherwise λ multiplies rounding error in the gradient.
    """
    largest = values.detach().amax(-1, keepdim=True)
    weights = soft_weights(values, lam)

    def weighted(terms: Tensor) -> Tensor:
        return (weights * terms).sum(-1, keepdim=True)

    if kind == "arithmetic":
        return (largest + weighted(values - largest)).squeeze(-1)

    sizes = values.abs().clamp_min(MAGNITUDE_FLOOR)
    anchor = largest.abs().clamp_min(MAGNITUDE_FLOOR)
    if kind == "geometric":
        # log(size / anchor): log1p keeps near ties exact, and log keeps tiny ratios finite.
        change = (sizes - anchor) / anchor
        log_ratios = change.clamp_min(-0.5).log1p().where(change > -0.5, (sizes / anchor).log())
        size = anchor * weighted(log_ratios).exp()
    else:
        # anchor / size - 1, written so that its gradient stays exact when the anchor is tiny.
        ratios_less_one = ((anchor - sizes) / sizes).where(sizes < 2 * anchor, anchor / sizes - 1)
        size = anchor / (1 + weighted(ratios_less_one))
    negative = (values < 0).any(-1, keepdim=True)
    sign = (1.0 - 2.0 * negative).masked_fill(negative & (largest > 0), float("nan"))
    return (sign * size).squeeze(-1)


def _hypervolume(losses: Tensor, lam: Tensor) -> Tensor:
    nadir = NADIR_SLACK * losses.detach().amax() + NADIR_MARGIN
    return -(nadir - losses).log().sum()


def _largest(losses: Tensor, lam: Tensor) -> Tensor:
    return losses.amax()


_ONE_SIGN = Requirement("losses of one sign", lambda objective: objective.sign != 0)
_POSITIVE = Requirement("positive losses", lambda objective: objective.sign > 0)
_LOG_LOSS = Requirement("discriminators trained on the log-loss", lambda objective: objective.is_log_loss)

_ROWS = (
    Aggregate("arithmetic", partial(soft_mean, kind="arithmetic"), has_lam=True),
    Aggregate("geometric", partial(soft_mean, kind="geometric"), _ONE_SIGN, has_lam=True),
    Aggregate("harmonic", partial(soft_mean, kind="harmonic"), _ONE_SIGN, has_lam=True),
    Aggregate("max", _largest),
    Aggregate("hypervolume", _hypervolume, _POSITIVE),
    Aggregate("f-boost", _largest, _LOG_LOSS, boosts=True, sees_booster=True),
    Aggregate("p-boost", _largest, _LOG_LOSS, boosts=True),
)
AGGREGATES = {row.name: row for row in _ROWS}
