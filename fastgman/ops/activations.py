"""A discriminator's non-linearity: leaky ReLU, then dropout."""

from typing import Annotated, NamedTuple

import torch
from torch import Tensor

from .access import Access
from .cpu.chunks import Chunk

_INTEGER_OF_SIZE = {2: torch.int16, 4: torch.int32, 8: torch.int64}


class Activation(NamedTuple):
    """With `activations`, each unit stays as open as it was when they were made. That map is its own derivative."""

    slope: float
    keep: Tensor | None = None  # uint8 [G, S, H, W, B, C]: 1 where dropout keeps a unit
    scale: Annotated[Tensor, Access.READ | Access.NOT_NEGATIVE] | None = None  # [G]: 1 / (1 - rate)
    activations: Tensor | None = None  # [G, S, H, W, B, C]


def prescaled(weight: Tensor, activation: Activation | None) -> Tensor:
    """Dropout's scale commutes with a ReLU, so it goes on the weights [G, ...], which are fewer than the units."""
    if activation is None or activation.scale is None:
        return weight
    return (weight * activation.scale.view(-1, *(1,) * (weight.dim() - 1))).to(weight.dtype)


def store(out: Tensor, chunk: Chunk, x: Tensor, activation: Activation | None) -> None:
    """Write one chunk through the activation, from x under `prescaled` weights. `out` may be its `activations`."""
    target = out[chunk]
    if activation is None:
        target.copy_(x)
        return
    if x.is_cpu and not x.is_contiguous():  # a CPU is very slow on a few interleaved channels
        in_place = activation.activations is not None and activation.activations.data_ptr() == out.data_ptr()
        x = x.contiguous() if in_place else target.copy_(x)
    if activation.activations is None:
        torch.ops.aten.leaky_relu.out(x, activation.slope, out=target)
    else:
        torch.ops.aten.leaky_relu_backward.grad_input(
            x, activation.activations[chunk], activation.slope, True, grad_input=target
        )
    # A plain ReLU is already shut wherever dropout left an activation of 0.
    if activation.keep is not None and (activation.slope or activation.activations is None):
        # Multiplying the bits by 0 or 1 gives the same floats, and a CPU does it in a third of the time.
        target.view(_INTEGER_OF_SIZE[target.element_size()]).mul_(activation.keep[chunk])
