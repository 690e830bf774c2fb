"""The gradient penalties, one row each. Like the objectives, they use tensor methods alone."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor

# A discriminator's images come in blocks of B, in this order. Mixed ones lie between a real image and a fake one.
REAL, FAKE, MIXED = range(3)


class Penalty(NamedTuple):
    blocks: range  # the images on which it is taken
    cost: Callable[[Tensor], Tensor]  # of the norm of ∂logit/∂image
    usual_weight: float

    def of(self, gradients: Tensor) -> Tensor:
        """∂logit/∂image [N, blocks·B, ...] -> [N]: the sum of the blocks' mean costs.

        torch defines a norm's gradient at 0 as 0, which keeps the penalty's finite there.
        """
        norms = gradients.reshape(*gradients.shape[:2], -1).norm(dim=-1)
        return self.cost(norms).mean(-1) * len(self.blocks)


def _half_square(norm: Tensor) -> Tensor:
    return norm.square() / 2


PENALTIES = {
    "gp": Penalty(range(MIXED, MIXED + 1), lambda norm: (norm - 1).square(), usual_weight=10.0),
    "r1": Penalty(range(REAL, REAL + 1), _half_square, usual_weight=0.1),
    "r1+r2": Penalty(range(REAL, FAKE + 1), _half_square, usual_weight=0.1),
}
