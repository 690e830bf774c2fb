"""Batch norm in training mode, followed by ReLU, on the map of a single group."""

import torch
from torch import Tensor

from ..architecture import NORM_EPS, NORM_MOMENTUM


def norm_relu(x: Tensor, gain: Tensor, shift: Tensor, running: Tensor, out: Tensor, statistics: Tensor) -> None:
    """Write the activations, and the batch's mean and inverse deviation [2, C]. Update the running statistics."""
    y, mean, inverse_deviation = torch.native_batch_norm(
        x.flatten(0, -2), gain, shift, running[0], running[1], True, NORM_MOMENTUM, NORM_EPS
    )
    torch.clamp_min(y.view(x.shape), 0, out=out)
    torch.stack([mean, inverse_deviation], out=statistics)


def norm_relu_backward(
    delta: Tensor, x: Tensor, activations: Tensor, statistics: Tensor, gain: Tensor, gain_out: Tensor, shift_out: Tensor
) -> None:
    """Turn the gradient at the activations into the one at x, in place, and write those of the gain and the shift."""
    torch.ops.aten.threshold_backward.grad_input(delta, activations, 0, grad_input=delta)
    x_gradient, gain_gradient, shift_gradient = torch.ops.aten.native_batch_norm_backward.default(
        delta.flatten(0, -2),
        x.flatten(0, -2),
        gain,
        None,
        None,
        statistics[0],
        statistics[1],
        True,
        NORM_EPS,
        [True] * 3,
    )
    delta.copy_(x_gradient.view(x.shape))
    gain_out.copy_(gain_gradient)
    shift_out.copy_(shift_gradient)
