"""The objectives with their derivatives, for one pair of logits at a time. See method.objectives."""

import triton
import triton.language as tl

from .log_loss import log_d, log_d_slope
from .scalar_math import one_less_exp

OBJECTIVES = {"minimax", "nonsaturating", "wasserstein", "hinge", "least-squares", "relativistic"}
OBJECTIVES |= {"kl", "reverse-kl", "pearson", "hellinger"}


@triton.jit
def objective_terms(r: tl.tensor, f: tl.tensor, squash: tl.tuple, NAME: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The term of V, with its derivatives by r and by f, and the term of L, with its derivative by f."""
    one = tl.full(r.shape, 1.0, tl.float32)
    if NAME == "minimax" or NAME == "nonsaturating":
        value = log_d(r, squash) + log_d(-f, squash)
        grad_r, grad_f = log_d_slope(r, squash), -log_d_slope(-f, squash)
    elif NAME == "wasserstein":
        value = r - f
        grad_r, grad_f = one, -one
    elif NAME == "hinge":
        value = -tl.where(r > 1.0, 0.0, 1.0 - r) - tl.where(f < -1.0, 0.0, 1.0 + f)
        grad_r, grad_f = tl.where(r < 1.0, one, 0.0), tl.where(f > -1.0, -one, 0.0)
    elif NAME == "least-squares":
        value = -(r - 1.0) * (r - 1.0) - f * f
        grad_r, grad_f = 2.0 - 2.0 * r, -2.0 * f
    elif NAME == "relativistic":
        value = log_d(r - f, squash)
        grad_r = log_d_slope(r - f, squash)
        grad_f = -grad_r
    elif NAME == "kl":
        value = r - tl.exp(f - 1.0)
        grad_r, grad_f = one, -tl.exp(f - 1.0)
    elif NAME == "reverse-kl":
        value = 1.0 - f - tl.exp(-r)
        grad_r, grad_f = tl.exp(-r), -one
    elif NAME == "pearson":
        value = r - f * f / 4.0 - f
        grad_r, grad_f = one, -f / 2.0 - 1.0
    else:
        tl.static_assert(NAME == "hellinger")
        value = one_less_exp(-r) + one_less_exp(f)
        grad_r, grad_f = tl.exp(-r), -tl.exp(f)

    if NAME == "nonsaturating":
        loss, loss_grad = -log_d(f, squash), -log_d_slope(f, squash)
    elif NAME == "hinge":
        loss, loss_grad = -f, -one
    elif NAME == "least-squares":
        loss, loss_grad = (f - 1.0) * (f - 1.0), 2.0 * f - 2.0
    elif NAME == "relativistic":
        loss, loss_grad = -log_d(f - r, squash), -log_d_slope(f - r, squash)
    else:
        loss, loss_grad = value, grad_f
    return value, grad_r, grad_f, loss, loss_grad
