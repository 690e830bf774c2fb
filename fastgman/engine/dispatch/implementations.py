"""The ways to run an op, by the names that a plan and a checkpoint store.

They are "twin", "looped twin", "kernel", and a kernel on a tile other than its rule's, such as "kernel [64, 128, ...]".
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import fields
from functools import partial
from inspect import signature
from typing import Any

from ...ops import Ops
from . import availability

Op = Callable[..., Any]

TWINS: dict[str, Op] = {field.name: field.default for field in fields(Ops) if callable(field.default)}
KERNEL, TWIN, LOOPED_TWIN = "kernel", "twin", "looped twin"


def is_kernel(choice: str) -> bool:
    return choice.startswith(KERNEL)


def implementation(name: str, choice: str) -> Op:
    """The function that runs the op `name` in that way."""
    if not is_kernel(choice):
        return partial(TWINS[name], looped=True) if choice == LOOPED_TWIN else TWINS[name]
    kernel = availability.load_kernel(name)
    return kernel if choice == KERNEL else partial(kernel, tile=json.loads(choice.removeprefix(KERNEL)))


def can_loop(name: str, args: Sequence[Any]) -> bool:
    """Whether the twin can make one library call for each of several groups."""
    return "looped" in signature(TWINS[name]).parameters and len(args[0]) > 1


def other_tiles(name: str, args: Sequence[Any], search: bool) -> list[str]:
    """The kernel's variants that every trial times and, with `search`, all the tiles that it offers for tuning."""
    module = availability.kernel_module(name)
    tiles = list(module.variants(*args)) if hasattr(module, "variants") else []
    if search and hasattr(module, "candidates"):
        tiles += module.candidates(*args)[1:]  # the first is the rule's
    return list(dict.fromkeys(f"{KERNEL} {json.dumps(list(tile))}" for tile in tiles))
