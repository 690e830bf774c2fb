"""The squashed log-loss, and the dtypes and the scale in which the method computes."""

import math

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid


def widen(tensor: Tensor) -> Tensor:
    """At least float32."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def as_network_input(samples: Tensor) -> Tensor:
    """uint8 pixels as float32 in [-1, 1]. Floats stay as they are."""
    if samples.is_floating_point():
        return samples
    half = samples.new_full((), 127.5, dtype=torch.float32)  # for a Python number, CUDA multiplies by its reciprocal
    return samples.float().sub_(half).div_(half)


def log_loss(logits: Tensor, real: bool, epsilon: float) -> Tensor:
    """[N, B] -> [N]: -mean log D, or -mean log(1 - D), with D = ε + (1 - 2ε)·σ(logit)."""
    log_d = logsigmoid(widen(logits if real else -logits))  # 1 - D(ℓ) = D(-ℓ)
    if epsilon > 0:
        log_d = torch.logaddexp(log_d + math.log1p(-2 * epsilon), log_d.new_full((), math.log(epsilon)))
    return -log_d.mean(-1)
