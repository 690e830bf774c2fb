"""A CPU's stand-in for a CUDA graph: a step's ops, replayed on the same buffers with frozen scalars."""

from contextlib import contextmanager
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from fastgman.engine import graph

from .launches import intercepting_launches


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []  # (function, args, kwargs, the new tensors among its results by position)
        self._depth = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        assert function is not torch.ops.aten._local_scalar_dense.default, "the step reads a value on the host"
        assert function is not torch.ops.aten.lift_fresh.default, "the step copies a value from the host"
        self._depth += 1
        result = function(*args, **(kwargs or {}))
        self._depth -= 1
        if not function.is_view and torch.Tag.inplace_view not in function.tags:
            given = {tensor.untyped_storage().data_ptr() for tensor in _tensors((args, kwargs))}
            new = {i: t.detach() for i, t in enumerate(_tensors(result)) if t.untyped_storage().data_ptr() not in given}
            # A graph holds addresses, so it does not follow `parameter.data = ...`.
            self.calls.append((function, *tree_map_only(torch.Tensor, torch.detach, (args, kwargs or {})), new))
        return result

    def on_launch(self, launch, kernel, grid, args, kwargs):
        if not self._depth:  # a launch inside a custom op is replayed with that op
            self.calls.append((launch, args, kwargs, {}))
        with _disable_current_modes():
            launch(*args, **kwargs)

    @torch.no_grad()
    def replay(self):
        for function, args, kwargs, new in self.calls:
            results = _tensors(function(*args, **kwargs))
            for position, buffer in new.items():
                buffer.copy_(results[position])


def _capture(step):
    step()  # the warm-up
    recording = Recording()
    with intercepting_launches(recording.on_launch), recording:
        step()
    return recording.replay


@contextmanager
def recorded_graphs():
    """Engines take their CUDA path, with recordings for graphs."""
    with mock.patch.multiple(graph, can_capture=lambda device: True, capture=_capture):
        yield
