"""Whether a user's module can go into a CUDA graph. A replay runs no Python, so this must be known beforehand."""

import pickle
import random
from collections import deque
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...models.spec import RunSpec
from ...utils.devices import seeded
from ...utils.torch_internals import TorchDispatchMode, tree_leaves
from .anchors import Anchors
from .probes import Probe, discriminator_probes, generator_probe

_aten = torch.ops.aten


class _Trace(TorchDispatchMode):
    """Notes each op with its Python arguments, and the first op that a graph cannot hold."""

    def __init__(self, device: torch.device, earlier: "_Trace | None" = None) -> None:
        super().__init__()
        self._device, self._made_earlier = device, earlier.made if earlier else {}
        self.calls: list[str] = []
        self.made: dict[int, Tensor] = {}  # new tensors by address, kept so that no address is used twice
        self.unsupported_reason: str | None = None
        self.in_backward = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.namespace == "profiler":  # record_function, whose handle is new in each call
            return result
        given = tree_leaves((args, kwargs))
        self.calls.append(f"{func} {[leaf.shape if isinstance(leaf, Tensor) else leaf for leaf in given]}")
        read = _by_address(given)
        self.made |= {address: t for address, t in _by_address(tree_leaves(result)).items() if address not in read}
        if read.keys() & self._made_earlier.keys():
            self.unsupported_reason = (
                self.unsupported_reason or "it replaces a tensor between calls, where it could update a buffer in place"
            )
        self.unsupported_reason = self.unsupported_reason or self._unsupported_reason(func, given, tree_leaves(result))
        return result

    def _unsupported_reason(self, func: Any, given: list[Any], results: list[Any]) -> str | None:
        tensors = [leaf for leaf in given if isinstance(leaf, Tensor)]
        here = [leaf.device == self._device for leaf in (*tensors, *results) if isinstance(leaf, Tensor)]
        # Indexing is tagged as data-dependent, which it is only with a mask.
        masks = func is not _aten.index.Tensor or any(t.dtype == torch.bool for t in tensors[1:])
        if torch.Tag.data_dependent_output in func.tags or (torch.Tag.dynamic_output_shape in func.tags and masks):
            return f"it reads a tensor's values on the host ({func})"
        if func is _aten.lift_fresh.default and any(here):
            return "it makes a tensor from Python values"
        if self.in_backward and torch.Tag.nondeterministic_seeded in func.tags:
            return "it rewinds the random generator, as activation checkpointing does for dropout"
        moves = func in (_aten._to_copy.default, _aten.copy_.default) and not all(here)
        if moves or (torch.Tag.nondeterministic_seeded in func.tags and not any(here)):
            return f"it computes off the training device ({func})"
        return None


def _by_address(leaves: list[Any]) -> dict[int, Tensor]:
    dense = [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.layout == torch.strided and leaf.numel()]
    return {tensor.untyped_storage().data_ptr(): tensor for tensor in dense}


def why_no_capture(spec: RunSpec, device: torch.device) -> str | None:
    """Why a replay of the user's networks would fail or be wrong, or None."""
    probes = discriminator_probes(spec, device)
    if spec.generator is not None:
        probes.insert(0, generator_probe(spec.generator, spec.config, len(spec.classes), device))
    return why_not_capturable(probes)


def why_not_capturable(probes: list[Probe]) -> str | None:
    for probe in probes:
        try:
            reason = _unsupported_reason(probe)
        except Exception as error:  # the module's own code may raise anything
            reason = f"it cannot be traced ({type(error).__name__}: {error})"
        if reason:
            return f"{probe.name} cannot be captured, because {reason}"
    return None


def _unsupported_reason(probe: Probe) -> str | None:
    module = probe.copy()
    anchors = Anchors(module)

    def traced(earlier: _Trace | None = None) -> _Trace:
        inputs = probe.inputs()
        with _Trace(probe.device, earlier) as trace:
            total = module(*inputs).sum()
            trace.in_backward = True
            total.backward()
            anchors.settle()
        module.zero_grad()
        return trace

    def python_state() -> dict[str, Any]:
        return {
            "it draws from Python's or NumPy's generator": pickle.dumps((random.getstate(), np.random.get_state())),
            "it keeps a changing value in Python": _fingerprint(module, set()),
        }

    with seeded(0, probe.device):
        traced()  # a first call may set things up
        before = python_state()
        first = traced()
        second = traced(first)
        after = python_state()
    reasons = [second.unsupported_reason, *(reason for reason, state in after.items() if state != before[reason])]
    reasons.append("its ops differ from call to call" if first.calls != second.calls else None)
    return next(filter(None, reasons), None)


def _fingerprint(value: Any, seen: set[int]) -> Any:
    """All the Python values that can be reached from an object, without its tensors and code."""
    if isinstance(value, int | float | str | np.generic):
        return repr(value)
    if isinstance(value, random.Random | np.random.Generator | np.random.RandomState | np.ndarray):
        return pickle.dumps(value)
    if isinstance(value, torch.Generator):
        return value.get_state().tolist()
    if isinstance(value, Tensor | type | ModuleType) or id(value) in seen:
        return None
    seen.add(id(value))
    items = (
        value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple | set | deque) else ()
    )
    return [_fingerprint(item, seen) for item in (*items, *getattr(value, "__dict__", {}).values())]
