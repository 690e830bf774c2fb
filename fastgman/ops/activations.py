"""A discriminator's non-linearity: leaky ReLU, then dropout."""

from typing import NamedTuple

import torch
from torch import Tensor

from .cpu.chunks import Tile

_INTEGER_OF_SIZE = {2: torch.int16, 4: torch.int32, 8: torch.int64}


class Activation(NamedTuple):
    """With `activations`, the gate stays as it was when it made them. It is then linear, and its own derivative."""

    slope: float
    keep: Tensor | None = None  # uint8 [G, S, H, W, B, C]: 1 where dropout keeps a unit
    scale: Tensor | None = None  # [G]: 1 / (1 - rate), which the kept units are multiplied by
    activations: Tensor | None = None  # [G, S, H, W, B, C]


def prescaled(weight: Tensor, gate: Activation | None) -> Tensor:
    """Dropout's scale commutes with the gate, so it goes on the weights [G, ...], which are fewer than the units."""
    if gate is None or gate.scale is None:
        return weight
    return (weight * gate.scale.view(-1, *(1,) * (weight.dim() - 1))).to(weight.dtype)


def store(out: Tensor, tile: Tile, x: Tensor, gate: Activation | None) -> None:
    """Write one tile through the gate, from x under `prescaled` weights. `out` may be the gate's activations."""
    target = out[tile]
    if gate is None:
        target.copy_(x)
        return
    if x.is_cpu and not x.is_contiguous():  # a CPU gates a few interleaved channels very slowly
        x = x.contiguous() if gate.activations is out else target.copy_(x)
    if gate.activations is None:
        torch.ops.aten.leaky_relu.out(x, gate.slope, out=target)
    else:
        torch.ops.aten.leaky_relu_backward.grad_input(x, gate.activations[tile], gate.slope, True, grad_input=target)
    # A plain ReLU is already shut wherever dropout left an activation of 0.
    if gate.keep is not None and (gate.slope or gate.activations is None):
        # Multiplying the bits by 0 or 1 gives the same floats, and a CPU does it in a third of the time.
        target.view(_INTEGER_OF_SIZE[target.element_size()]).mul_(gate.keep[tile])
