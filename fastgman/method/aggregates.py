"""The ways to join N losses into one, a row each. Like the objectives, they use tensor methods alone."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from .objectives import Objective
from .tables import Table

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


def _heaviest(values: Tensor, lam: Tensor) -> Tensor:
    """The value with the largest weight [..., 1], as a constant."""
    least, largest = values.detach().aminmax(dim=-1, keepdim=True)
    return least.where(lam < 0, largest)


def soft_weights(values: Tensor, lam: Tensor) -> Tensor:
    """softmax(λ·values) along the last axis."""
    return (lam * (values - _heaviest(values, lam))).softmax(-1)


def soft_mean(values: Tensor, lam: Tensor, kind: str) -> Tensor:
    """[..., N] -> [...]: the mean of the given kind under the weights softmax(λ·values).

    Every term is taken relative to the heaviest value. Otherwise λ multiplies rounding error in the gradient.
    """
    heaviest = _heaviest(values, lam)
    weights = soft_weights(values, lam)

    def weighted(terms: Tensor) -> Tensor:
        return (weights * terms).sum(-1, keepdim=True)

    if kind == "arithmetic":
        return (heaviest + weighted(values - heaviest)).squeeze(-1)

    sizes = values.abs().clamp_min(MAGNITUDE_FLOOR)
    anchor = heaviest.abs().clamp_min(MAGNITUDE_FLOOR)
    if kind == "geometric":
        # log(size / anchor): log1p keeps near ties exact, and log keeps tiny ratios finite.
        change = (sizes - anchor) / anchor
        log_ratios = change.clamp_min(-0.5).log1p().where(change > -0.5, (sizes / anchor).log())
        size = anchor * weighted(log_ratios).exp()
    else:
        # Harmonic. This is anchor / size - 1, written so that its gradient stays exact when the anchor is tiny.
        ratios_less_one = ((anchor - sizes) / sizes).where(sizes < 2 * anchor, anchor / sizes - 1)
        size = anchor / (1 + weighted(ratios_less_one))
    has_negative, has_positive = (values < 0).any(-1, keepdim=True), (values > 0).any(-1, keepdim=True)
    sign = (1.0 - 2.0 * has_negative).masked_fill(has_negative & has_positive, float("nan"))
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
AGGREGATES = Table("aggregate", _ROWS)


def register_aggregate(name: str, function: Callable[[Tensor, Tensor], Tensor]) -> None:
    """Make `Config(aggregate=name)` join the discriminators' losses by your own differentiable torch function.

    A checkpoint holds only the name, so register it in every process that trains the run, and keep no state in it.

    Args:
        name: any but a built-in aggregate's.
        function: from the losses [N] and λ [] to the generator's loss F []. If it uses λ, then λ can be learned.
    """
    AGGREGATES.register(Aggregate(name, function, has_lam=True), function)
