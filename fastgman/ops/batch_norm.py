"""Batch norm in training mode, followed by ReLU, on the map of a single group."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..models.layers import NORM_EPS, NORM_MOMENTUM
from .access import Output, Updated
from .cpu import narrow_norm


class Norm(NamedTuple):
    """One such layer: its weights, and what a forward pass writes."""

    gain: Tensor  # [C]
    shift: Tensor  # [C]
    running: Updated  # [2, C]: mean and variance
    statistics: Output  # [2, C]: the batch's mean and inverse deviation
    x: Output  # the map before the layer
    activations: Output  # and after it


class NormGradients(NamedTuple):
    gain: Output
    shift: Output
    x: Output


def norm_relu(norm: Norm) -> None:
    """From x, write the activations and the statistics, and update the running ones."""
    x, (mean, variance) = norm.x.flatten(0, -2), norm.running
    y, *statistics = (
        narrow_norm.forward(x, norm.gain, norm.shift, norm.running)
        if narrow_norm.is_narrow(x)
        else torch.native_batch_norm(x, norm.gain, norm.shift, mean, variance, True, NORM_MOMENTUM, NORM_EPS)
    )
    torch.clamp_min(y.view(norm.x.shape), 0, out=norm.activations)
    torch.stack(statistics, out=norm.statistics)


def norm_relu_backward(norm: Norm, out: NormGradients) -> None:
    """`out.x` comes in as the gradient at the activations."""
    torch.ops.aten.threshold_backward.grad_input(out.x, norm.activations, 0, grad_input=out.x)
    delta, x, library = out.x.flatten(0, -2), norm.x.flatten(0, -2), torch.ops.aten.native_batch_norm_backward.default
    grad_x, grad_gain, grad_shift = (
        narrow_norm.backward(delta, x, norm.gain, norm.statistics)
        if narrow_norm.is_narrow(x)
        else library(delta, x, norm.gain, None, None, *norm.statistics, True, NORM_EPS, [True] * 3)
    )
    for target, gradient in zip(out, (grad_gain, grad_shift, grad_x.view(out.x.shape)), strict=True):
        target.copy_(gradient)
