"""The gradient penalties, one row each. Like the objectives, they use tensor methods alone."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor

# A discriminator's images come in blocks of B, in this order. Mixed ones lie between a real image and a fake one.
REAL, FAKE, MIXED = range(3)
LEAST_SQUARE = 1e-30


@dataclass(frozen=True)
class Penalty:
    name: str
    blocks: range  # the images on which it is taken
    cost: Callable[[Tensor], Tensor] = field(repr=False)  # of one image, from the squared norm of its ∂logit/∂image
    usual_weight: float


class WeightedPenalty(NamedTuple):
    kind: Penalty
    weight: float | Tensor  # a tensor [] when the device computes it from a schedule

    def of(self, squares: Tensor) -> Tensor:
        """Squared norms of ∂logit/∂image on the penalised blocks [N, S, B] -> [N], weight included."""
        return self.weight * self.kind.cost(squares).mean(-1).sum(-1)


def _distance_from_one(square: Tensor) -> Tensor:
    """(norm - 1)². The floor gives the root a finite gradient where the critic is flat."""
    return (square.clamp_min(LEAST_SQUARE).sqrt() - 1).square()


_ROWS = (
    Penalty("gp", range(MIXED, MIXED + 1), _distance_from_one, usual_weight=10.0),
    Penalty("r1", range(REAL, REAL + 1), lambda square: square / 2, usual_weight=0.1),
    Penalty("r1+r2", range(REAL, FAKE + 1), lambda square: square / 2, usual_weight=0.1),
)
PENALTIES = {row.name: row for row in _ROWS}
