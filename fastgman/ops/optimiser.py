"""Adam over one flat buffer."""

import math

import torch
from torch import Tensor

ADAM_EPS = 1e-8


def adam(
    weights: Tensor,
    gradients: Tensor,
    mean: Tensor,
    square: Tensor,
    rounded: Tensor,
    average: Tensor,
    done: Tensor,
    lr: float,
    betas: tuple[float, float],
    clip: float | None,
    ema: float | None,
) -> None:
    """Take a step in place and add it to the count `done`, clamp to ±clip, and bring the weights' copies up to date.

    `rounded` is the copy in the compute dtype, or empty. `average` follows the first len(average) weights, with a
    half-life of `ema` times the steps so far.
    """
    step = done.add_(1)
    torch._fused_adam_(
        [weights], [gradients], [mean], [square], [], [step.float()],
        lr=lr, beta1=betas[0], beta2=betas[1], weight_decay=0.0, eps=ADAM_EPS, amsgrad=False, maximize=False,
    )  # fmt: skip
    if clip:
        weights.clamp_(-clip, clip)
    rounded.copy_(weights[: len(rounded)])
    if ema:
        log_decay = math.log(0.5) / (ema * step.to(weights.dtype))
        average.lerp_(weights[: len(average)], -log_decay.expm1())
