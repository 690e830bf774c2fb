"""Leaky ReLU and dropout as an epilogue. See ops.gates.Gate."""

from typing import Any

import triton
import triton.language as tl

from ..ops.activations import Activation
from .launching import of_group, optional


def gate_arguments(gate: Activation | None) -> tuple[Any, ...]:
    if gate is None:
        return (None,) * 4
    # A plain ReLU is already shut wherever dropout left an activation of 0.
    keep = gate.keep if gate.slope or gate.activations is None else None
    return float(gate.slope), optional(gate.activations), optional(keep), optional(gate.scale)


@triton.jit
def gated(
    x: tl.tensor,
    group: tl.tensor,
    offsets: tl.tensor,
    inside: tl.tensor,
    slope: tl.tensor,
    held: tl.tuple,
    keep: tl.tuple,
    scale: tl.tuple,
) -> tl.tensor:
    if slope is not None:
        signs = x if held is None else tl.load(of_group(held, group) + offsets, inside, 0.0).to(tl.float32)
        x = tl.where(signs > 0.0, x, x * slope)
    if scale is not None:
        x *= tl.load(of_group(scale, group))
    if keep is not None:
        x = tl.where(tl.load(of_group(keep, group) + offsets, inside, 0) != 0, x, 0.0)
    return x
