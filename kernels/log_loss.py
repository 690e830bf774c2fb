"""The squashed-sigmoid log-loss, forward and backward. Its twin is formulas.log_loss.

With a = log((1 - 2ε)·σ(ℓ)), log D = logaddexp(a, log ε), and its derivative is σ(a - log ε)·σ(-ℓ).
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .scalar_math import log1p, log_sigmoid, sigmoid

_BLOCK = 256


@triton.jit
def _forward_kernel(
    logits: tl.tensor,
    losses: tl.tensor,
    batch: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    sign: tl.tensor,
    log_span: tl.tensor,
    log_epsilon: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    total = tl.zeros([BLOCK], tl.float32)
    start = row * 0
    while start < batch:
        columns = start + tl.arange(0, BLOCK)
        inside = columns < batch
        x = sign * tl.load(logits + row * row_stride + columns * column_stride, inside, 0.0).to(tl.float32)
        a = log_sigmoid(x) + log_span
        log_d = tl.maximum(a, log_epsilon) + log1p(tl.exp(-tl.abs(a - log_epsilon)))
        total += tl.where(inside, log_d, 0.0)
        start += BLOCK
    tl.store(losses + row, -tl.sum(total) / batch)


@triton.jit
def _backward_kernel(
    logits: tl.tensor,
    upstream: tl.tensor,
    gradients: tl.tensor,
    count: tl.tensor,
    upstream_stride: tl.tensor,
    batch: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    sign: tl.tensor,
    log_span: tl.tensor,
    log_epsilon: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    row, column, inside = index // batch, index % batch, index < count
    x = sign * tl.load(logits + row * row_stride + column * column_stride, inside, 0.0).to(tl.float32)
    slope = sigmoid(log_sigmoid(x) + log_span - log_epsilon) * sigmoid(-x)
    weight = tl.load(upstream + row * upstream_stride, inside, 0.0).to(tl.float32)
    tl.store(gradients + index, -sign * weight / batch * slope, inside)


def _scalars(logits: Tensor, real: bool, epsilon: float) -> tuple[float, ...]:
    log_epsilon = math.log(epsilon) if epsilon else -math.inf
    return logits.shape[1], *logits.stride(), 1.0 if real else -1.0, math.log1p(-2 * epsilon), log_epsilon


@torch.library.custom_op("fastgman::log_loss_backward", mutates_args=())
def _backward(logits: Tensor, upstream: Tensor, real: bool, epsilon: float) -> Tensor:
    gradients = _new_gradients(logits)
    with torch.cuda.device_of(logits):
        _backward_kernel[(triton.cdiv(logits.numel(), _BLOCK),)](
            logits, upstream, gradients, logits.numel(), upstream.stride(0), *_scalars(logits, real, epsilon), _BLOCK
        )
    return gradients


@torch.library.custom_op("fastgman::log_loss", mutates_args=())
def log_loss(logits: Tensor, real: bool, epsilon: float) -> Tensor:
    """[N, B] -> float32 [N]."""
    losses = _new_losses(logits)
    with torch.cuda.device_of(logits):
        _forward_kernel[(len(logits),)](logits, losses, *_scalars(logits, real, epsilon), _BLOCK)
    return losses


def _new_gradients(logits: Tensor, *_: Any) -> Tensor:
    return logits.new_empty(logits.shape)


def _new_losses(logits: Tensor, *_: Any) -> Tensor:
    return logits.new_empty(logits.shape[0], dtype=torch.float32)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[0])
    ctx.settings = inputs[1:]


def _pull_back(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
    return _backward(*ctx.saved_tensors, upstream, *ctx.settings), None, None


_backward.register_fake(_new_gradients)
log_loss.register_fake(_new_losses)
log_loss.register_autograd(_pull_back, setup_context=_save)
