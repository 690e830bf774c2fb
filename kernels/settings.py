"""A setting reaches a kernel as a number or, if it follows a schedule, as a pointer to this step's value."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor


def setting_args(name: str, value: float | Tensor) -> dict[str, Any]:
    """The keyword arguments `name` and `name_ptr`."""
    if isinstance(value, Tensor):
        return {name: 0.0, f"{name}_ptr": value}
    return {name: float(value), f"{name}_ptr": None}


@triton.jit
def setting_value(number: tl.tensor, pointer: tl.tensor) -> tl.tensor:
    return number if pointer is None else tl.load(pointer)
