"""The soft means, forward and backward, one program for each row. Their twin is method.aggregates.soft_mean.

Each value becomes a term u that is 0 at the value with the largest weight, and F is a function of m = Σ w·u. Then
∂m/∂L_i = w_i·(u'_i + λ·(u_i - m)) and ∂m/∂λ = Σ w·(u - m)·(L - Σ w·L), in which λ never meets a rounded large number.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..method.aggregates import MAGNITUDE_FLOOR
from .launching import launch, wait_for_previous_kernel
from .scalar_math import log1p

_FLOOR = tl.constexpr(MAGNITUDE_FLOOR)


@triton.jit
def soft_mean_of(x: tl.tensor, mask: tl.tensor, lam: tl.tensor, KIND: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Returns F, its derivatives by the values and by λ, and the weights."""
    largest = tl.max(tl.where(mask, x, float("-inf")))
    heaviest = tl.where(lam < 0.0, tl.min(tl.where(mask, x, float("inf"))), largest)
    x = tl.where(mask, x, heaviest)
    gaps = x - heaviest
    scores = lam * gaps
    weights = tl.where(mask, tl.exp(scores - tl.max(scores)), 0.0)
    weights /= tl.sum(weights)

    if KIND == "arithmetic":
        terms, slopes = gaps, tl.full(x.shape, 1.0, tl.float32)
        m = tl.sum(weights * terms)
        mean, outer = heaviest + m, 1.0
    else:
        sizes, anchor = tl.maximum(tl.abs(x), _FLOOR), tl.maximum(tl.abs(heaviest), _FLOOR)
        negative = tl.min(x) < 0.0
        sign = tl.where(negative, tl.where(largest > 0.0, float("nan"), -1.0), 1.0)
        slopes = tl.where(tl.abs(x) >= _FLOOR, sign / sizes, 0.0)
        if KIND == "geometric":
            change = (sizes - anchor) / anchor
            terms = tl.where(change > -0.5, log1p(tl.maximum(change, -0.5)), tl.log(sizes / anchor))
            m = tl.sum(weights * terms)
            mean = sign * anchor * tl.exp(m)
            outer = mean
        else:
            terms, slopes = (anchor - sizes) / sizes, -slopes * (anchor / sizes)
            m = tl.sum(weights * terms)
            mean = sign * anchor / (1.0 + m)
            outer = -mean / (1.0 + m)

    grad_values = outer * (weights * (slopes + lam * (terms - m)))
    grad_lam = outer * tl.sum(weights * (terms - m) * (gaps - tl.sum(weights * gaps)))
    return mean, grad_values, grad_lam, weights


@triton.jit
def _row(
    values: tl.tensor, lam: tl.tensor, count: tl.tensor, KIND: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, ...]:
    mask = tl.arange(0, BLOCK) < count
    x = tl.load(values + tl.arange(0, BLOCK), mask=mask, other=0.0).to(tl.float32)
    return soft_mean_of(x, mask, tl.load(lam).to(tl.float32), KIND)


@triton.jit
def soft_mean_fwd_kernel(
    values: tl.tensor, lam: tl.tensor, means: tl.tensor, count: tl.tensor, KIND: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    wait_for_previous_kernel()
    row = tl.program_id(0).to(tl.int64)
    mean, _grad_values, _grad_lam, _weights = _row(values + row * count, lam, count, KIND, BLOCK)
    tl.store(means + row, mean)


@triton.jit
def soft_mean_bwd_kernel(
    values: tl.tensor,
    lam: tl.tensor,
    upstream: tl.tensor,
    value_gradients: tl.tensor,
    lam_gradients: tl.tensor,
    count: tl.tensor,
    KIND: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    wait_for_previous_kernel()
    row = tl.program_id(0).to(tl.int64)
    _mean, grad_values, grad_lam, _weights = _row(values + row * count, lam, count, KIND, BLOCK)
    weight, columns = tl.load(upstream + row).to(tl.float32), tl.arange(0, BLOCK)
    tl.store(value_gradients + row * count + columns, weight * grad_values, mask=columns < count)
    tl.store(lam_gradients + row, weight * grad_lam)


def _launch(kernel: Any, values: Tensor, kind: str, *tensors: Tensor) -> None:
    count = values.shape[-1]
    block = max(32, triton.next_power_of_2(count))
    launch(kernel, (values.numel() // count,), values)(
        values.contiguous(), *tensors, count, kind, block, num_warps=min(max(block // 128, 1), 16)
    )


@torch.library.custom_op("fastgman::soft_mean_backward", mutates_args=())
def _backward(values: Tensor, lam: Tensor, upstream: Tensor, kind: str) -> tuple[Tensor, Tensor]:
    gradients = _new_gradients(values)
    _launch(soft_mean_bwd_kernel, values, kind, lam, upstream.contiguous(), *gradients)
    return gradients


@torch.library.custom_op("fastgman::soft_mean", mutates_args=())
def soft_mean(values: Tensor, lam: Tensor, kind: str) -> Tensor:
    """[..., N] and a scalar λ -> float32 [...]."""
    means = _new_means(values)
    _launch(soft_mean_fwd_kernel, values, kind, lam, means)
    return means


def _new_means(values: Tensor, *_: Any) -> Tensor:
    return values.new_empty(values.shape[:-1], dtype=torch.float32)


def _new_gradients(values: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return values.new_empty(values.shape), _new_means(values)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.kind = inputs[2]


def _gradient(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor, None]:
    grad_values, grad_lam = _backward(*ctx.saved_tensors, upstream, ctx.kind)
    return grad_values, grad_lam.sum() if grad_lam.dim() else grad_lam, None


_backward.register_fake(_new_gradients)
soft_mean.register_fake(_new_means)
soft_mean.register_autograd(_gradient, setup_context=_save)
