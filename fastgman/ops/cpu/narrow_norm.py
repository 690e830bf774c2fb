"""Batch norm of a matrix [rows, C] with too few channels to fill a CPU's vectors, where torch's is ten times slower.

Sixteen rows are laid side by side, and their sums joined afterwards.
"""

import torch
from torch import Tensor

from ...models.layers import NORM_EPS, NORM_MOMENTUM

_FOLD = 16  # the lanes of a vector


def is_narrow(x: Tensor) -> bool:
    return x.is_cpu and x.shape[-1] < _FOLD and len(x) % _FOLD == 0


def forward(x: Tensor, gain: Tensor, shift: Tensor, running: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """As torch.native_batch_norm in training: the output, the mean and the inverse deviation."""
    unused = running.repeat(1, _FOLD)  # they set the statistics' dtype
    means, variances = torch.batch_norm_update_stats(_folded(x), unused[0], unused[1], 0)
    spread, mean = torch.var_mean(means.view(_FOLD, -1), 0, correction=0)
    variance = spread + variances.view(_FOLD, -1).mean(0)
    running.lerp_(torch.stack([mean, variance * (len(x) / (len(x) - 1))]), NORM_MOMENTUM)
    inverse_deviation = (variance + NORM_EPS).rsqrt()
    return _affine(x, mean, gain * inverse_deviation, shift), mean, inverse_deviation


def backward(delta: Tensor, x: Tensor, gain: Tensor, statistics: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients by x, the gain and the shift."""
    operands = _folded(delta), _folded(x), gain.repeat(_FOLD), None, None, *statistics.repeat(1, _FOLD)
    _, *sums = torch.ops.aten.native_batch_norm_backward.default(*operands, True, NORM_EPS, [False, True, True])
    grad_gain, grad_shift = (each.view(_FOLD, -1).sum(0) for each in sums)
    mean, inverse_deviation = statistics
    centred = _affine(x, mean, grad_gain * inverse_deviation / -len(x), grad_shift / -len(x)).add_(_folded(delta))
    zeros = torch.zeros_like(mean)
    return _affine(centred.view(x.shape), zeros, gain * inverse_deviation, zeros), grad_gain, grad_shift


def _folded(x: Tensor) -> Tensor:
    return x.view(len(x) // _FOLD, -1)


def _affine(x: Tensor, centre: Tensor, factor: Tensor, offset: Tensor) -> Tensor:
    """(x - centre)·factor + offset, rounded once."""
    vectors = torch.stack([factor, offset, centre, torch.ones_like(centre)]).repeat(1, _FOLD)
    return torch.native_batch_norm(_folded(x), vectors[0], vectors[1], vectors[2], vectors[3], False, 0, 0)[0]
