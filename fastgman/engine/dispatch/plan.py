"""Which implementation of each op a run uses. No kernel is trusted before it has agreed with its twin."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from functools import partial
from inspect import signature
from typing import Any

import torch
from torch import Tensor

from ...errors import RunError, SettingError
from ...ops import NoKernelError, Ops
from ..graph import CaptureError
from .availability import interprets, load_kernel, summary_of, why_no_kernels
from .plan_cache import Finding, PlanCache
from .trials import Op, Trial

OPS = tuple(field.name for field in fields(Ops))
KERNEL, TWIN, LOOPED_TWIN = "kernel", "twin", "looped twin"


def plan_for(backend: str, device: torch.device) -> "Plan | None":
    """None where the twins run unexamined."""
    if backend in ("torch", "reference") or (backend == "auto" and device.type != "cuda"):
        return None
    if backend == "triton" and interprets():
        return Plan(device, required=True)
    if unsupported_reason := why_no_kernels(device):
        if backend == "triton":
            raise SettingError(f"backend='triton' cannot run: {unsupported_reason}; use 'auto' or 'torch'")
        warnings.warn(
            f"training runs on torch's ops, which is slower: {unsupported_reason}", RuntimeWarning, stacklevel=3
        )
    return Plan(device, backend == "triton", unsupported_reason)


class Plan:
    """When an op first meets a layout of arguments, its implementations are tried, and the fastest right one runs."""

    def __init__(self, device: torch.device, required: bool = False, unsupported_reason: str | None = None) -> None:
        """With `required`, every kernel runs or raises. With an `obstacle`, none is tried."""
        self.cache, self._required, self._unsupported_reason = PlanCache(device), required, unsupported_reason
        self.findings: dict[str, Finding] = {}  # by call, in the order of a step
        self._may_loop = device.type == "cuda"  # on a CPU the twins decide that by size
        self._recorded: Mapping[str, str] = {}
        self.of_all_ranks: Callable[[str], list[str]] = lambda choice: [choice]
        self._faulty: set[str] = set()
        self._chosen: dict[str, Op] = {}
        self.ops = Ops(**{name: partial(self._run, name) for name in OPS})

    def record(self) -> dict[str, Any]:
        """For a checkpoint."""
        choices = {call: finding.choice for call, finding in self.findings.items()}
        return {"setting": self.cache.setting, "choices": {**self._recorded, **choices}}

    def follow(self, record: Mapping[str, Any]) -> None:
        """Repeat a saved run's choices, whatever the timings say now, so that it resumes bit for bit."""
        if record.get("setting") == self.cache.setting:
            self._recorded = record["choices"]

    def _run(self, name: str, *args: Any) -> Any:
        if (call := f"{name}({', '.join(map(_layout, args))})") not in self._chosen:
            self.findings[call] = finding = self._decide(name, call, args)
            self._chosen[call] = (
                load_kernel(name) if finding.choice == KERNEL else self._twins(name, args)[finding.choice]
            )
        return self._chosen[call](*args)

    def _decide(self, name: str, call: str, args: Sequence[Any]) -> Finding:
        key = f"{call} without kernels" if self._unsupported_reason else call
        if (finding := self.cache.read().get(key)) is None:
            finding, lasts = self._try(name, args)
            finding = self.cache.settle(key, finding) if lasts else finding
        wanted = KERNEL if self._required else self._recorded.get(call, finding.choice)
        if wanted != finding.choice and (wanted != KERNEL or finding.error is not None):
            finding = finding._replace(choice=wanted, reason=None if wanted == KERNEL else "the checkpoint chose it")
        # Ranks share their gradients, so only Adam's rounding could make their weights differ.
        if name == "adam" and len(set(self.of_all_ranks(finding.choice))) > 1:
            finding = finding._replace(choice=TWIN, reason="another rank runs the twin")
        return finding

    def _try(self, name: str, args: Sequence[Any]) -> tuple[Finding, bool]:
        """Also says whether the finding may be cached. A fault is met, and named, again in each run."""
        candidates, error, reason = self._twins(name, args), None, self._unsupported_reason
        try:
            trial = Trial(candidates[TWIN], args)
            if not reason:
                error = trial.error_of(kernel := load_kernel(name))
                candidates[KERNEL] = kernel
        except NoKernelError as limit:
            reason = f"the kernel does not cover this: {limit}"
        except torch.OutOfMemoryError:  # a trial holds several copies of its arguments
            if self._required:
                raise
            return Finding(TWIN, {}, None, self._report(name, "there is too little memory to check it")), False
        except Exception as fault:  # compilers and drivers raise errors of many types
            return Finding(TWIN, {}, None, self._report(name, summary_of(fault))), False
        untimed = Finding(TWIN if reason else KERNEL, {}, error, reason), False
        if self._required and interprets():
            return untimed
        try:
            times = {each: round(trial.microseconds_of(op), 2) for each, op in candidates.items()}
        except (CaptureError, torch.OutOfMemoryError):
            return untimed
        choice = min(times, key=times.__getitem__)
        return Finding(choice, times, error, reason or (None if choice == KERNEL else "the kernel is slower")), True

    def _report(self, name: str, fault: str) -> str:
        problem = f"the Triton kernel {name} cannot be used: {fault}"
        if self._required:
            raise RunError(problem)
        if name not in self._faulty:
            self._faulty.add(name)
            warnings.warn(f"{problem}. Its torch twin runs instead.", RuntimeWarning, stacklevel=2)
        return problem

    def _twins(self, name: str, args: Sequence[Any]) -> dict[str, Op]:
        twin = getattr(Ops(), name)
        loops = self._may_loop and "looped" in signature(twin).parameters and len(args[0]) > 1
        return {TWIN: twin} | ({LOOPED_TWIN: partial(twin, looped=True)} if loops else {})


def _layout(arg: Any) -> str:
    """All of an argument that can change which code runs. Seeds and rates do not."""
    if isinstance(arg, Tensor):
        strides = "" if arg.is_contiguous() else "/" + ",".join(map(str, arg.stride()))
        return f"{str(arg.dtype).removeprefix('torch.')}[{','.join(map(str, arg.shape))}{strides}]"
    if isinstance(arg, tuple):
        return f"({', '.join(map(_layout, arg))})"
    if isinstance(arg, int | float):
        return str(arg) if isinstance(arg, int) and 0 <= arg < 2**31 else "·" if arg else "0"
    return str(arg)
