"""Leaky ReLU and dropout as an epilogue. See ops.activations.Activation."""

from typing import Any

import triton
import triton.language as tl

from ..ops.activations import Activation
from .launching import group_ptr, grouped


def activation_args(activation: Activation | None) -> dict[str, Any]:
    """The keyword arguments of a kernel that calls `activate_tile`."""
    if activation is None:
        return dict.fromkeys(("slope", "saved", "keep", "keep_scale"))
    # The derivative of a plain ReLU is already 0 wherever dropout left an activation of 0.
    needs_mask = activation.slope or activation.activations is None
    return {
        "slope": float(activation.slope),
        "saved": grouped(activation.activations),
        "keep": grouped(activation.keep if needs_mask else None),
        "keep_scale": grouped(activation.scale),
    }


@triton.jit
def activate_tile(
    x: tl.tensor,
    group: tl.tensor,
    offsets: tl.tensor,
    mask: tl.tensor,
    slope: tl.tensor,
    saved: tl.tuple,
    keep: tl.tuple,
    keep_scale: tl.tuple,
) -> tl.tensor:
    """Apply the activation to x or, given the `saved` activations, multiply x by its derivative there."""
    if slope is not None:
        signs = x
        if saved is not None:
            signs = tl.load(group_ptr(saved, group) + offsets, mask=mask, other=0.0).to(tl.float32)
        x = tl.where(signs > 0.0, x, x * slope)
    if keep_scale is not None:
        x *= tl.load(group_ptr(keep_scale, group))
    if keep is not None:
        kept = tl.load(group_ptr(keep, group) + offsets, mask=mask, other=0)
        x = tl.where(kept != 0, x, 0.0)
    return x
