"""Whether Triton's kernels can run here at all, and finding them."""

from collections.abc import Callable
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import torch

from ...utils.torch_internals import without_dispatch_modes

_OLDEST_GPU = (8, 0)


def kernel_module(name: str) -> ModuleType:
    """The module of that name under kernels/. Importing it imports Triton."""
    return import_module(f"...kernels.{name}", __package__)


def load_kernel(name: str) -> Callable[..., Any]:
    """The function of that name in the module of that name."""
    return getattr(kernel_module(name), name)


def interprets() -> bool:
    """Whether Triton runs kernels on the CPU, as it does in tests."""
    return find_spec("triton") is not None and import_module("triton").knobs.runtime.interpret


@cache
def why_no_kernels(device: torch.device) -> str | None:
    """Why no kernel can run on this device, or None."""
    if find_spec("triton") is None:
        return "the triton package is not installed"
    if device.type != "cuda":
        return f"Triton's kernels need a CUDA device, not {str(device)!r}"
    if (capability := torch.cuda.get_device_capability(device)) < _OLDEST_GPU:
        return "the kernels need a GPU of compute capability 8.0 or more, and this one has {}.{}".format(*capability)
    try:
        with torch.cuda.device(device), without_dispatch_modes():  # the caller may be tracing
            load_kernel("uniform")(0, torch.zeros((), dtype=torch.int64, device=device), (1,))
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # compilers and drivers raise errors of many types
        return (
            f"Triton cannot build a kernel, for which it needs a C compiler and Python's headers ({summary_of(error)})"
        )
    return None


def summary_of(error: Exception) -> str:
    """The error's type and last line. A compiler's message quotes the source, and ends with the cause."""
    last_line = str(error).strip().rpartition("\n")[2]
    return f"{type(error).__name__}: {last_line}"
