"""Batch norm, forward or backward, in three launches.

The kernel that makes the map also stores two partial sums for each channel, as [2, channels, parts]. A second launch
adds the parts, and a third passes over the map with the result.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ..models.layers import NORM_EPS, NORM_MOMENTUM
from ..ops.batch_norm import Norm, NormGradients
from .launching import block_size, dense, launch, wait_for_previous_kernel
from .reductions import new_partials

_EPS = tl.constexpr(NORM_EPS)
_MOMENTUM = tl.constexpr(NORM_MOMENTUM)
_BLOCK_ELEMENTS = 2048


def new_sums(norm: Norm, parts: int) -> Tensor:
    """Room for what `store_sums` writes."""
    return dense(new_partials(norm.x, 2, norm.x.shape[-1], parts))


@triton.jit
def store_sums(
    sums: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    part: tl.tensor,
    channels: tl.tensor,
    mask: tl.tensor,
    CHANNELS: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    """Store the column sums of two tiles that are 0 outside the map. Each column has its channel and its part."""
    pointers = sums + channels * PARTS + part
    tl.store(pointers, tl.sum(first, 0), mask=mask)
    tl.store(pointers + CHANNELS * PARTS, tl.sum(second, 0), mask=mask)


@triton.jit
def _add_parts(
    sums: tl.tensor, channel: tl.tensor, CHANNELS: tl.constexpr, PARTS: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, ...]:
    first = tl.zeros([BLOCK], tl.float32)
    second = tl.zeros([BLOCK], tl.float32)
    for start in range(0, PARTS, BLOCK):
        parts = start + tl.arange(0, BLOCK)
        first += tl.load(sums + channel * PARTS + parts, mask=parts < PARTS, other=0.0)
        second += tl.load(sums + (CHANNELS + channel) * PARTS + parts, mask=parts < PARTS, other=0.0)
    return tl.sum(first), tl.sum(second)


@triton.jit
def _update_running(running: tl.tensor, latest: tl.tensor) -> None:
    old = tl.load(running)
    tl.store(running, old + _MOMENTUM * (latest - old))


@triton.jit
def batch_norm_stats_kernel(
    sums: tl.tensor,
    running: tl.tensor,
    statistics: tl.tensor,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
    PARTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    wait_for_previous_kernel()
    channel = tl.program_id(0)
    total, squares = _add_parts(sums, channel, CHANNELS, PARTS, BLOCK)
    mean = total / ROWS
    variance = squares / ROWS - mean * mean
    variance = tl.where(variance < 0.0, 0.0, variance)
    tl.store(statistics + channel, mean)
    tl.store(statistics + CHANNELS + channel, tl.rsqrt(variance + _EPS))
    _update_running(running + channel, mean)
    _update_running(running + CHANNELS + channel, variance * (ROWS / (ROWS - 1)))


@triton.jit
def batch_norm_wgrad_kernel(
    sums: tl.tensor,
    grad_gain: tl.tensor,
    grad_shift: tl.tensor,
    CHANNELS: tl.constexpr,
    PARTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    wait_for_previous_kernel()
    channel = tl.program_id(0)
    for_gain, for_shift = _add_parts(sums, channel, CHANNELS, PARTS, BLOCK)
    tl.store(grad_gain + channel, for_gain)
    tl.store(grad_shift + channel, for_shift)


@triton.jit
def _block_of_map(
    ROWS: tl.constexpr, CHANNELS: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """This program's offsets, their mask, and each column's channel."""
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    channels = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    mask = (rows < ROWS)[:, None] & (channels < CHANNELS)[None, :]
    return rows[:, None] * CHANNELS + channels[None, :], mask, channels


@triton.jit
def _per_channel(vector: tl.tensor, channels: tl.tensor, CHANNELS: tl.constexpr) -> tl.tensor:
    return tl.load(vector + channels, mask=channels < CHANNELS, other=0.0)[None, :]


@triton.jit
def load_normalised(
    x: tl.tensor, mask: tl.tensor, statistics: tl.tensor, channels: tl.tensor, CHANNELS: tl.constexpr
) -> tl.tensor:
    """A tile of the map, less the batch's mean and over its deviation."""
    centred = tl.load(x, mask=mask, other=0.0).to(tl.float32) - _per_channel(statistics, channels, CHANNELS)
    return centred * _per_channel(statistics + CHANNELS, channels, CHANNELS)


@triton.jit
def batch_norm_relu_kernel(
    x: tl.tensor,
    statistics: tl.tensor,
    gain: tl.tensor,
    shift: tl.tensor,
    out: tl.tensor,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    wait_for_previous_kernel()
    offsets, mask, channels = _block_of_map(ROWS, CHANNELS, BLOCK_M, BLOCK_N)
    normalised = load_normalised(x + offsets, mask, statistics, channels, CHANNELS)
    y = normalised * _per_channel(gain, channels, CHANNELS) + _per_channel(shift, channels, CHANNELS)
    tl.store(out + offsets, tl.where(y < 0.0, 0.0, y), mask=mask)  # This ReLU keeps a NaN.


@triton.jit
def batch_norm_bwd_kernel(
    x: tl.tensor,
    statistics: tl.tensor,
    gain: tl.tensor,
    grad_gain: tl.tensor,
    grad_shift: tl.tensor,
    grad: tl.tensor,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    wait_for_previous_kernel()
    offsets, mask, channels = _block_of_map(ROWS, CHANNELS, BLOCK_M, BLOCK_N)
    normalised = load_normalised(x + offsets, mask, statistics, channels, CHANNELS)
    through_variance = normalised * _per_channel(grad_gain, channels, CHANNELS)
    through_mean = _per_channel(grad_shift, channels, CHANNELS)
    grad_y = tl.load(grad + offsets, mask=mask, other=0.0).to(tl.float32)
    factor = _per_channel(gain, channels, CHANNELS) * _per_channel(statistics + CHANNELS, channels, CHANNELS)
    tl.store(grad + offsets, factor * (grad_y - (through_variance + through_mean) / ROWS), mask=mask)


def _launch_per_channel(kernel: Any, sums: Tensor) -> Callable[..., None]:
    _, channels, parts = sums.shape
    run = launch(kernel, (channels,), sums)
    return partial(run, sums=sums, CHANNELS=channels, PARTS=parts, BLOCK=block_size(parts, 128, 4096))


def _launch_over_map(kernel: Any, norm: Norm) -> Callable[..., None]:
    rows, channels = norm.x.shape[:-1].numel(), norm.x.shape[-1]
    block_n = block_size(channels, 4, 128)
    block_m = _BLOCK_ELEMENTS // block_n
    run = launch(kernel, (triton.cdiv(rows, block_m), triton.cdiv(channels, block_n)), norm.x)
    tensors = {"x": dense(norm.x), "statistics": dense(norm.statistics), "gain": dense(norm.gain)}
    return partial(run, **tensors, ROWS=rows, CHANNELS=channels, BLOCK_M=block_m, BLOCK_N=block_n)


def norm_relu(norm: Norm, sums: Tensor) -> None:
    """From partial sums of x and x², write the statistics and the activations, and update the running statistics."""
    _launch_per_channel(batch_norm_stats_kernel, sums)(
        running=dense(norm.running), statistics=dense(norm.statistics), ROWS=norm.x.shape[:-1].numel()
    )
    _launch_over_map(batch_norm_relu_kernel, norm)(shift=dense(norm.shift), out=dense(norm.activations))


def norm_backward(norm: Norm, sums: Tensor, out: NormGradients) -> None:
    """`out.x` comes in as the gradient at the norm's output, and `sums` has the parts of the other two gradients."""
    gradients = {"grad_gain": dense(out.gain), "grad_shift": dense(out.shift)}
    _launch_per_channel(batch_norm_wgrad_kernel, sums)(**gradients)
    _launch_over_map(batch_norm_bwd_kernel, norm)(**gradients, grad=dense(out.x))
