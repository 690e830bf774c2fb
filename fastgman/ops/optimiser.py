"""Adam over one flat buffer."""

import math
from typing import Annotated, Any, NamedTuple

from torch import Tensor

from ..models.spec import AdamSpec
from ..utils.torch_internals import fused_adam_
from .access import Access, Output, Updated

ADAM_EPS = 1e-8


class AdamBuffers(NamedTuple):
    weights: Updated
    gradients: Tensor
    mean: Updated
    square: Annotated[Tensor, Access.READ | Access.WRITE | Access.NOT_NEGATIVE]
    compute_weights: Output  # the copy in the compute dtype, or empty
    average: Updated  # of the first len(average) weights


def adam(spec: AdamSpec, buffers: AdamBuffers, updates_done: Updated) -> None:
    """Take a step in place and count it, clamp the weights, and bring their copies up to date."""
    weights, gradients, mean, square, compute_weights, average = buffers
    step = updates_done.add_(1)
    beta1, beta2 = spec.betas
    options: dict[str, Any] = {"lr": spec.lr, "beta1": beta1, "beta2": beta2, "eps": ADAM_EPS, "weight_decay": 0.0}
    fused_adam_([weights], [gradients], [mean], [square], [], [step.float()], **options, amsgrad=False, maximize=False)
    if spec.clip:
        weights.clamp_(-spec.clip, spec.clip)
    compute_weights.copy_(weights[: len(compute_weights)])
    if spec.ema:
        log_decay = math.log(0.5) / (spec.ema * step.to(weights.dtype))
        average.lerp_(weights[: len(average)], -log_decay.expm1())
