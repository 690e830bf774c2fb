"""Which implementation of each op a run uses. No kernel is trusted before it has agreed with its twin."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from ..errors import RunError, SettingError
from ..ops import Ops

# Each is the function of that name in the module of that name under kernels/.
KERNELS = ("random_words", "shuffled_indices", "log_loss", "soft_mean", "adam")
_TOLERANCE = 1e-3  # of an output's norm, or of its change


def choose_ops(backend: str, device: torch.device) -> Ops:
    """The ops for the backend "torch", "triton" or "auto"."""
    has_triton = find_spec("triton") is not None
    if backend == "torch" or (backend == "auto" and not (has_triton and device.type == "cuda")):
        return Ops()
    if not has_triton:
        raise SettingError("backend='triton' needs the triton package, which is not installed; use 'auto' or 'torch'")
    if device.type != "cuda" and not import_module("triton").knobs.runtime.interpret:
        raise SettingError(f"backend='triton' needs a CUDA device, not {str(device)!r}; use 'auto' or 'torch'")
    twins = Ops()
    return replace(twins, **{name: _Checked(name, getattr(twins, name), backend == "triton") for name in KERNELS})


def load_kernel(name: str) -> Callable[..., Any]:
    return getattr(import_module(f"..kernels.{name}", __package__), name)


class _Checked:
    """Runs a kernel, after trying it beside its twin on copies of the first arguments of each shape."""

    def __init__(self, name: str, twin: Callable[..., Any], required: bool) -> None:
        self._name, self._twin, self._required = name, twin, required
        self._chosen: Callable[..., Any] | None = None
        self._tried: set[tuple[Any, ...]] = set()

    def __call__(self, *args: Any) -> Any:
        signature = tuple(arg.shape if isinstance(arg, Tensor) else arg for arg in args)
        if self._chosen is None or (self._chosen is not self._twin and signature not in self._tried):
            self._chosen = self._choose(args)
            self._tried.add(signature)
        return self._chosen(*args)

    def _choose(self, args: Sequence[Any]) -> Callable[..., Any]:
        expected = _effects(self._twin, args)
        try:
            kernel = load_kernel(self._name)
            for (before, wanted), (_, got) in zip(expected, _effects(kernel, args), strict=True):
                _compare(got, wanted, before)
        except Exception as error:  # compilers and drivers raise errors of many types
            problem = f"the Triton kernel {self._name} cannot be used: {type(error).__name__}: {error}"
            if self._required:
                raise RunError(problem) from error
            warnings.warn(f"{problem}. Its torch twin runs instead.", RuntimeWarning, stacklevel=2)
            return self._twin
        return kernel


def _effects(op: Callable[..., Any], args: Sequence[Any]) -> list[tuple[Tensor | None, Tensor]]:
    """All that an op does to copies of its arguments, as (before, after): them, its result, and its gradients."""
    copies = [
        arg.detach().clone().requires_grad_(arg.requires_grad) if isinstance(arg, Tensor) else arg for arg in args
    ]
    result = op(*copies)
    effects: list[tuple[Tensor | None, Tensor]] = [
        (arg.detach(), copy.detach()) for arg, copy in zip(args, copies, strict=True) if isinstance(arg, Tensor)
    ]
    if result is not None:
        leaves = [copy for copy in copies if isinstance(copy, Tensor) and copy.requires_grad]
        gradients = torch.autograd.grad(result.sum(), leaves) if result.requires_grad else ()
        effects += [(None, tensor.detach()) for tensor in (result, *gradients)]
    return effects


def _compare(got: Tensor, wanted: Tensor, before: Tensor | None) -> None:
    if not wanted.is_floating_point():
        if not torch.equal(got, wanted):
            raise ArithmeticError("its integers differ from its twin's")
        return
    # An update in place is judged by its change, which can be far smaller than the value, plus the value's rounding.
    change = wanted if before is None else wanted - before
    allowed = _TOLERANCE * change.double().norm() + 2 * torch.finfo(wanted.dtype).eps * wanted.double().norm()
    error = (got.double() - wanted.double()).norm()
    if allowed.isfinite() and not error <= allowed:
        raise ArithmeticError(f"it differs from its twin by {error:.3g}, where {allowed:.3g} is allowed")
