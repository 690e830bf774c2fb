"""The engine's ops in torch. They are the CPU path, and the twins against which kernels are checked.

They work on feature maps as layout.py defines them, and write into buffers that the caller keeps from step to step.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from torch import Tensor

from ..models import conditioning
from . import bank_ends, convolutions, generator_layers, losses, optimiser, random, schedule

Result = TypeVar("Result")


class NoKernelError(Exception):
    """A kernel does not cover these arguments, and leaves them to its twin."""


@dataclass(frozen=True)
class Ops:
    """One implementation of each op, in the order of a step: the twin, unless a plan has put a kernel in its place."""

    interpolate: Callable[..., None] = schedule.interpolate
    gather: Callable[..., Tensor] = random.gather
    uniform: Callable[..., Tensor] = random.uniform
    append_labels: Callable[..., Tensor] = conditioning.append_labels
    project_norm: Callable[..., None] = generator_layers.project_norm
    transpose_norm: Callable[..., None] = generator_layers.transpose_norm
    transpose_tanh: Callable[..., None] = generator_layers.transpose_tanh
    dropout_masks: Callable[..., None] = random.dropout_masks
    pack_inputs: Callable[..., None] = bank_ends.pack_inputs
    conv: Callable[..., None] = convolutions.conv
    linear_head: Callable[..., None] = bank_ends.linear_head
    loss: Callable[..., None] = losses.loss
    conv_transpose: Callable[..., None] = convolutions.conv_transpose
    penalty: Callable[..., None] = losses.penalty
    scale_add: Callable[..., None] = losses.scale_add
    weight_gradient: Callable[..., None] = convolutions.weight_gradient
    linear_head_gradient: Callable[..., None] = bank_ends.linear_head_gradient
    embedding_gradient: Callable[..., None] = bank_ends.embedding_gradient
    tanh_backward: Callable[..., None] = generator_layers.tanh_backward
    conv_norm_backward: Callable[..., None] = generator_layers.conv_norm_backward
    project_gradient: Callable[..., None] = generator_layers.project_gradient
    adam: Callable[..., None] = optimiser.adam

    def task(
        self, function: Callable[[], Result], reads: Sequence[Tensor], writes: Sequence[Tensor], stream: Hashable = None
    ) -> Result:
        """Run a piece of a step that is no op. It declares its tensors, and any that it returns are new.

        Tasks that name the same `stream` run on one, in order, and may share tensors that they do not declare. A
        backward pass must name the stream of its forward pass, because autograd runs it there.
        """
        return function()
