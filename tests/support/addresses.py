"""Catches the memory faults that Triton's interpreter lets pass."""

from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from .launches import intercepting_launches


def _extent(tensor):
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()


@contextmanager
def checking_addresses():
    """Fail on an access outside the launch's tensors, and on an address that one launch writes twice."""
    from triton.runtime import interpreter
    from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder

    extents, written = [], []

    def on_launch(launch, kernel, grid, args, kwargs):
        extents[:] = [
            _extent(arg) for arg in tree_leaves((args, kwargs)) if isinstance(arg, torch.Tensor) and arg.numel()
        ]
        written[:] = [np.zeros(0, np.uint64)]
        launch(*args, **kwargs)
        addresses = np.concatenate(written)
        assert len(np.unique(addresses)) == len(addresses), "an address was written twice"

    def touched(pointers, mask):
        addresses = pointers.data[np.broadcast_to(mask.data.astype(bool), pointers.data.shape)].ravel()
        inside = np.any([(start <= addresses) & (addresses < stop) for start, stop in extents], axis=0)
        assert inside.all(), "an access is out of bounds"
        return addresses

    def load(builder, pointers, mask, *rest, original=InterpreterBuilder.create_masked_load):
        touched(pointers, mask)
        return original(builder, pointers, mask, *rest)

    def store(builder, pointers, value, mask, *rest, original=InterpreterBuilder.create_masked_store):
        written.append(touched(pointers, mask))
        return original(builder, pointers, value, mask, *rest)

    def call(function, *args, original=InterpretedFunction.__call__, **kwargs):
        """The interpreter patches Triton's language again for every call of a helper, which takes most of its time."""
        if function.fn.__module__.startswith("fastgman."):
            return function.rewrite()(*args, **kwargs)
        return original(function, *args, **kwargs)

    def patch_tensor(tensor, scope, original=interpreter._patch_lang_tensor):
        """Triton 3.6 reads a loop's run-time bounds in a way that numpy 2.4 refuses."""
        original(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    # The interpreter tests each integer operation for overflow, and drops the result unless it is debugging.
    options = replace(interpreter.interpreter_builder.options, sanitize_overflow=False)
    with (
        mock.patch.object(interpreter.interpreter_builder, "options", options),
        mock.patch.object(interpreter, "_patch_lang_tensor", patch_tensor),
        mock.patch.object(InterpretedFunction, "__call__", call),
        intercepting_launches(on_launch),
        mock.patch.multiple(InterpreterBuilder, create_masked_load=load, create_masked_store=store),
    ):
        yield


@contextmanager
def only_the_last_program():
    """Each launch runs one program, the last of its grid."""
    from triton.runtime.interpreter import GridExecutor, InterpreterBuilder

    def run(executor, *args, original=GridExecutor.__call__, **kwargs):
        grid, executor.grid = (*executor.grid, 1, 1)[:3], (1,)

        def place(builder, *_):
            builder.grid_dim, builder.grid_idx = grid, tuple(size - 1 for size in grid)

        with mock.patch.object(InterpreterBuilder, "set_grid_idx", place):
            original(executor, *args, **kwargs)

    with mock.patch.object(GridExecutor, "__call__", run):
        yield
