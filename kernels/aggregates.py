"""The aggregates with their derivatives. See method.aggregates."""

import triton
import triton.language as tl

from ..method.aggregates import MEANS, NADIR_MARGIN, NADIR_SLACK
from .soft_mean import soft_mean_of

AGGREGATES = {*MEANS, "max", "hypervolume"}
SUM = "sum"  # Under it each ∂F/∂logit is ∂L/∂logit, from which autograd can go on through any other aggregate.
_SUM = tl.constexpr(SUM)
_SLACK, _MARGIN = tl.constexpr(NADIR_SLACK), tl.constexpr(NADIR_MARGIN)


@triton.jit
def aggregate_of(losses: tl.tensor, mask: tl.tensor, lam: tl.tensor, NAME: tl.constexpr) -> tuple[tl.tensor, ...]:
    """F, its derivatives by the losses and by λ, and each discriminator's share."""
    largest = tl.max(tl.where(mask, losses, float("-inf")))
    grad_lam = 0.0
    if NAME == "max":
        ties = tl.where(mask & (losses == largest), 1.0, 0.0)
        aggregate = largest
        grad_losses = ties / tl.sum(ties)
        shares = grad_losses
    elif NAME == _SUM:
        aggregate = tl.sum(tl.where(mask, losses, 0.0))
        grad_losses = tl.where(mask, 1.0, 0.0)
        shares = grad_losses
    elif NAME == "hypervolume":
        gaps = tl.where(mask, _SLACK * largest + _MARGIN - losses, 1.0)
        aggregate = -tl.sum(tl.log(gaps))
        grad_losses = tl.where(mask, 1.0 / gaps, 0.0)
        shares = grad_losses / tl.sum(grad_losses)
    else:
        aggregate, grad_losses, grad_lam, shares = soft_mean_of(losses, mask, lam, NAME)
    return aggregate, grad_losses, grad_lam, shares
