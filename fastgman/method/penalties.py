"""The gradient penalties, one row each. Like the objectives, they use tensor methods alone."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor

# A discriminator's images come in blocks of B, in this order. Mixed ones lie between a real image and a fake one.
REAL, FAKE, MIXED = range(3)
LEAST_SQUARE = 1e-30


class Penalty(NamedTuple):
    blocks: range  # the images on which it is taken
    cost: Callable[[Tensor], Tensor]  # of one image, from the squared norm of its ∂logit/∂image
    usual_weight: float


def _distance_from_one(square: Tensor) -> Tensor:
    """(norm - 1)². The floor gives the root a finite gradient where the critic is flat."""
    return (square.clamp_min(LEAST_SQUARE).sqrt() - 1).square()


PENALTIES = {
    "gp": Penalty(range(MIXED, MIXED + 1), _distance_from_one, usual_weight=10.0),
    "r1": Penalty(range(REAL, REAL + 1), lambda square: square / 2, usual_weight=0.1),
    "r1+r2": Penalty(range(REAL, FAKE + 1), lambda square: square / 2, usual_weight=0.1),
}
