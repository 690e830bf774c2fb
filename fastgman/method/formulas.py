"""The log-loss and the soft means in plain torch. The reference uses them, and they are the twins of their kernels."""

import math

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

# With ε = 0 a value can be exactly 0, which has neither a logarithm nor a reciprocal.
MAGNITUDE_FLOOR = 1e-12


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


def soft_mean(values: Tensor, lam: Tensor, kind: str) -> Tensor:
    """[..., N] -> [...]: the mean of the given kind under the weights softmax(λ·values).

    Every term is taken relative to the largest value. Otherwise λ multiplies rounding error in the gradient.
    """
    values = widen(values)
    largest = values.detach().amax(-1, keepdim=True)
    weights = torch.softmax(lam * (values - largest), -1)

    def weighted(terms: Tensor) -> Tensor:
        return (weights * terms).sum(-1, keepdim=True)

    if kind == "arithmetic":
        return (largest + weighted(values - largest)).squeeze(-1)

    negative = (values < 0).any(-1, keepdim=True)
    sizes, anchor = values.abs().clamp_min(MAGNITUDE_FLOOR), largest.abs().clamp_min(MAGNITUDE_FLOOR)
    if kind == "geometric":
        # log(size / anchor): log1p keeps near ties exact, and log keeps tiny ratios finite.
        change = (sizes - anchor) / anchor
        log_ratios = torch.where(change > -0.5, change.clamp_min(-0.5).log1p(), (sizes / anchor).log())
        size = anchor * weighted(log_ratios).exp()
    else:
        # anchor / size - 1, written so that its gradient stays exact when the anchor is tiny.
        size = anchor / (1 + weighted(_ratio_less_one(anchor, sizes)))
    signed = torch.where(negative, -size, size)
    return (signed * torch.where(negative & (largest > 0), torch.nan, 1.0)).squeeze(-1)


def _ratio_less_one(anchor: Tensor, sizes: Tensor) -> Tensor:
    return torch.where(sizes < 2 * anchor, (anchor - sizes) / sizes, anchor / sizes - 1)
