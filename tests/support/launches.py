"""A hook on Triton launches, which a dispatch mode does not see."""

from contextlib import contextmanager
from importlib.util import find_spec
from unittest import mock


@contextmanager
def intercepting_launches(handle):
    """Each `kernel[grid](*args, **kwargs)` becomes `handle(launch, kernel, grid, args, kwargs)`."""
    if find_spec("triton") is None:
        yield
        return
    from triton.runtime.jit import KernelInterface

    original = KernelInterface.__getitem__

    def intercepted(kernel, grid):
        return lambda *args, **kwargs: handle(original(kernel, grid), kernel, grid, args, kwargs)

    with mock.patch.object(KernelInterface, "__getitem__", intercepted):
        yield
