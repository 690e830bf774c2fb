"""Keeping a module's tensors in one place in memory, although its forward pass may put new ones in their stead.

Hand-written spectral norms do that, with `self.u = ...` or `u.data = ...`. Adam, a checkpoint and a CUDA graph all
know a tensor by where it was.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn


class Anchors:
    """Where each parameter and buffer of a module lies now."""

    def __init__(self, module: nn.Module) -> None:
        self._anchors = [
            (layer, name, tensor, tensor.data)
            for layer in module.modules()
            for name, tensor in (*layer.named_parameters(recurse=False), *layer.named_buffers(recurse=False))
        ]

    def settle(self, keep_values: bool = True) -> None:
        """Put each replaced tensor back in its storage. Call it after the backward passes."""
        for layer, name, tensor, storage in self._anchors:
            current = getattr(layer, name)
            if current.data_ptr() != storage.data_ptr():
                if keep_values:
                    storage.copy_(current.detach())
                tensor.data = storage
            if current is not tensor:
                setattr(layer, name, tensor)


@contextmanager
def restoring(module: nn.Module) -> Iterator[None]:
    """Undo what calls do to a module's buffers and frozen parameters, so that no call depends on an earlier one."""
    anchors = Anchors(module)
    frozen = (tensor for tensor in module.parameters() if not tensor.requires_grad)
    saved = [(tensor.data, tensor.detach().clone()) for tensor in (*module.buffers(), *frozen)]
    try:
        yield
    finally:
        anchors.settle(keep_values=False)
        for storage, values in saved:
            storage.copy_(values)
