"""Telling calls apart by all that can change which code runs. Values, seeds and rates do not."""

from collections.abc import Hashable, Sequence
from dataclasses import fields, is_dataclass
from typing import Any

from torch import Tensor


def signature_of(name: str, args: Sequence[Any]) -> str:
    """Such as `conv(bfloat16[5,2,32,32,20,1], ...)`. It is the same in every process."""
    return f"{name}{_described(tuple(args))}"


def quick_key(arg: Any) -> Hashable:
    """Arguments with equal keys have equal signatures, and a key takes less time to make."""
    if isinstance(arg, Tensor):
        return arg.dtype, arg.shape, arg.stride()
    if isinstance(arg, tuple):
        return tuple(map(quick_key, arg))
    return None if arg is None else _described(arg)


def _described(arg: Any) -> str:
    if isinstance(arg, float):
        return "·" if arg else "0"
    if isinstance(arg, int):
        return str(arg) if 0 <= arg < 2**31 else "·"  # any other integer is a random key
    if isinstance(arg, Tensor):
        strides = "" if arg.is_contiguous() else "/" + ",".join(map(str, arg.stride()))
        return f"{str(arg.dtype).removeprefix('torch.')}[{','.join(map(str, arg.shape))}{strides}]"
    if isinstance(arg, tuple):
        return f"({', '.join(map(_described, arg))})"
    if is_dataclass(arg):
        return _described(tuple(getattr(arg, field.name) for field in fields(arg) if field.repr))
    if callable(arg):  # its repr holds an address
        return getattr(arg, "__qualname__", type(arg).__name__)
    return str(arg)
