"""How much memory there is, and what to say when it runs out."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from .config import Config
from .errors import RunError


def host_bytes() -> int:
    """The machine's memory. Windows does not tell, but nor does it promise more than it has."""
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else sys.maxsize


@contextmanager
def explaining_exhaustion(config: Config) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError | torch.OutOfMemoryError) and "DefaultCPUAllocator" not in str(error):
            raise
        settings = ", ".join(f"{name} ({getattr(config, name)})" for name in ("width", "discriminators"))
        raise RunError(
            f"out of memory; lower batch_size ({config.batch_size}), or else {settings} or image_size"
        ) from error
