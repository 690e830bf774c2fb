"""What an op does with each of its tensors, as its annotations declare it. A plain `Tensor` is only read.

The plan's trials and the order of the streams both rest on this. A tensor that an op returns is new, and written.
"""

from collections.abc import Callable, Iterator, Sequence
from enum import Flag, auto
from functools import cache
from inspect import signature
from typing import Annotated, Any, get_type_hints

from torch import Tensor


class Access(Flag):
    READ = auto()
    WRITE = auto()
    # These say what a trial must respect when it makes up arguments.
    TOO_LARGE_TO_COPY = auto()
    NOT_NEGATIVE = auto()
    FILTERS = auto()  # a weight whose last three axes are summed over


Output = Annotated[Tensor, Access.WRITE]
Updated = Annotated[Tensor, Access.READ | Access.WRITE]
Filters = Annotated[Tensor, Access.READ | Access.FILTERS]
Dataset = Annotated[Tensor, Access.READ | Access.TOO_LARGE_TO_COPY]


def accesses(twin: Callable[..., Any], args: Sequence[Any]) -> Iterator[tuple[Tensor, Access]]:
    """Each tensor among an op's arguments, depth first, with its access.

    An annotation on a tuple covers all that is in it. Without one, a named tuple's fields speak for themselves.
    """
    for declared, arg in zip(_declared(twin), args, strict=False):
        yield from _within(arg, declared)


def _within(arg: Any, declared: Access | None) -> Iterator[tuple[Tensor, Access]]:
    if isinstance(arg, Tensor):
        yield arg, declared or Access.READ
    elif isinstance(arg, tuple):
        fields = _declared(type(arg)) if declared is None and hasattr(arg, "_fields") else [declared] * len(arg)
        for field, item in zip(fields, arg, strict=True):
            yield from _within(item, field)


@cache
def _declared(owner: Any) -> list[Access | None]:
    """For each parameter of a function, or field of a named tuple."""
    hints = get_type_hints(owner, localns={"Tensor": Tensor}, include_extras=True)
    return [_access_in(hints[name]) for name in signature(owner).parameters]


def _access_in(hint: Any) -> Access | None:
    """It may stand inside a union or a tuple, as in `Output | None`."""
    marks = (*getattr(hint, "__metadata__", ()), *map(_access_in, getattr(hint, "__args__", ())))
    return next((mark for mark in marks if isinstance(mark, Access)), None)
