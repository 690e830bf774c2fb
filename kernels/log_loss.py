"""The squashed-sigmoid log-loss, forward and backward. Its twin is formulas.log_loss.

With a = log((1 - 2ε)·σ(ℓ)), log D = logaddexp(a, log ε), and its derivative is σ(a - log ε)·σ(-ℓ).
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launching import launch, wait_for_previous_kernel
from .scalar_math import log1p, log_sigmoid, sigmoid

_BLOCK = 256


def squashing(epsilon: float) -> tuple[float, float]:
    return math.log1p(-2 * epsilon), math.log(epsilon) if epsilon else -math.inf


@triton.jit
def log_d(x: tl.tensor, squash: tl.tuple) -> tl.tensor:
    a = log_sigmoid(x) + squash[0]
    return tl.maximum(a, squash[1]) + log1p(tl.exp(-tl.abs(a - squash[1])))


@triton.jit
def log_d_slope(x: tl.tensor, squash: tl.tuple) -> tl.tensor:
    return sigmoid(log_sigmoid(x) + squash[0] - squash[1]) * sigmoid(-x)


@triton.jit
def log_loss_fwd_kernel(
    logits: tl.tensor,
    losses: tl.tensor,
    batch: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    sign: tl.tensor,
    squash: tl.tuple,
    BLOCK: tl.constexpr,
) -> None:
    wait_for_previous_kernel()
    row = tl.program_id(0).to(tl.int64)
    total = tl.zeros([BLOCK], tl.float32)
    start = row * 0
    while start < batch:
        columns = start + tl.arange(0, BLOCK)
        mask = columns < batch
        x = sign * tl.load(logits + row * row_stride + columns * column_stride, mask=mask, other=0.0).to(tl.float32)
        total += tl.where(mask, log_d(x, squash), 0.0)
        start += BLOCK
    tl.store(losses + row, -tl.sum(total) / batch)


@triton.jit
def log_loss_bwd_kernel(
    logits: tl.tensor,
    upstream: tl.tensor,
    gradients: tl.tensor,
    count: tl.tensor,
    upstream_stride: tl.tensor,
    batch: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    sign: tl.tensor,
    squash: tl.tuple,
    BLOCK: tl.constexpr,
) -> None:
    wait_for_previous_kernel()
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    row, column, mask = index // batch, index % batch, index < count
    x = sign * tl.load(logits + row * row_stride + column * column_stride, mask=mask, other=0.0).to(tl.float32)
    weight = tl.load(upstream + row * upstream_stride, mask=mask, other=0.0).to(tl.float32)
    tl.store(gradients + index, -sign * weight / batch * log_d_slope(x, squash), mask=mask)


def _scalars(logits: Tensor, real: bool, epsilon: float) -> dict[str, Any]:
    return {
        "batch": logits.shape[1],
        "row_stride": logits.stride(0),
        "column_stride": logits.stride(1),
        "sign": 1.0 if real else -1.0,
        "squash": squashing(epsilon),
        "BLOCK": _BLOCK,
    }


@torch.library.custom_op("fastgman::log_loss_backward", mutates_args=())
def _backward(logits: Tensor, upstream: Tensor, real: bool, epsilon: float) -> Tensor:
    gradients = _new_gradients(logits)
    launch(log_loss_bwd_kernel, (triton.cdiv(logits.numel(), _BLOCK),), logits)(
        logits=logits,
        upstream=upstream,
        gradients=gradients,
        count=logits.numel(),
        upstream_stride=upstream.stride(0),
        **_scalars(logits, real, epsilon),
    )
    return gradients


@torch.library.custom_op("fastgman::log_loss", mutates_args=())
def log_loss(logits: Tensor, real: bool, epsilon: float) -> Tensor:
    """[N, B] -> float32 [N]."""
    losses = _new_losses(logits)
    launch(log_loss_fwd_kernel, (len(logits),), logits)(logits=logits, losses=losses, **_scalars(logits, real, epsilon))
    return losses


def _new_gradients(logits: Tensor, *_: Any) -> Tensor:
    return logits.new_empty(logits.shape)


def _new_losses(logits: Tensor, *_: Any) -> Tensor:
    return logits.new_empty(logits.shape[0], dtype=torch.float32)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[0])
    ctx.settings = inputs[1:]


def _gradient(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
    return _backward(*ctx.saved_tensors, upstream, *ctx.settings), None, None


_backward.register_fake(_new_gradients)
log_loss.register_fake(_new_losses)
log_loss.register_autograd(_gradient, setup_context=_save)
