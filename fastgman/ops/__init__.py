"""The engine's ops in torch. They are the CPU path, and the twins against which kernels are checked.

They work on feature maps as layout.py defines them, and write into buffers that the caller keeps from step to step.
"""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from .. import formulas
from . import batch_norm, convolutions, gates, optimiser, random


@dataclass(frozen=True)
class Ops:
    """One implementation of each op: the twin, unless a plan has put a kernel of the same signature in its place."""

    random_words: Callable[..., None] = random.random_words
    shuffled_indices: Callable[..., Tensor] = random.shuffled_indices
    conv: Callable[..., None] = convolutions.conv
    conv_transpose: Callable[..., None] = convolutions.conv_transpose
    weight_gradient: Callable[..., None] = convolutions.weight_gradient
    sum_of_images: Callable[..., None] = convolutions.sum_of_images
    through_gate: Callable[..., None] = gates.through_gate
    norm_relu: Callable[..., None] = batch_norm.norm_relu
    norm_relu_backward: Callable[..., None] = batch_norm.norm_relu_backward
    log_loss: Callable[..., Tensor] = formulas.log_loss
    soft_mean: Callable[..., Tensor] = formulas.soft_mean
    adam: Callable[..., None] = optimiser.adam
