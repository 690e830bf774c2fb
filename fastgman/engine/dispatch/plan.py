"""Which implementation of each op a run uses. No kernel is trusted before it has agreed with its twin."""

import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from ...errors import RunError, SettingError
from ...ops import NoKernelError, Ops, Result
from ...utils.devices import deterministic_mode, seeded
from ..graph import is_capturing
from .availability import interprets, summary_of, why_no_kernels
from .implementations import KERNEL, LOOPED_TWIN, TWIN, TWINS, Op, can_loop, implementation, is_kernel, other_tiles
from .plan_cache import Finding, PlanCache
from .signatures import quick_key, signature_of
from .trials import Trial

OPS = tuple(TWINS)


def plan_for(backend: str, device: torch.device, progress: bool = False) -> "Plan | None":
    """The plan of one run, or None where the twins run unexamined."""
    if backend in ("torch", "reference") or (backend == "auto" and device.type != "cuda"):
        return None
    if backend == "triton" and interprets():
        return Plan(device, required=True)
    if unsupported_reason := why_no_kernels(device):
        if backend == "triton":
            raise SettingError(f"backend='triton' cannot run: {unsupported_reason}; use 'auto' or 'torch'")
        _warn(f"training runs on torch's ops, which is slower: {unsupported_reason}")
    return Plan(device, backend == "triton", unsupported_reason, progress=progress)


@cache
def planned_ops(device: torch.device) -> Ops:
    """For callers outside a run: the ops under one plan for the whole process, or the twins where no kernel runs."""
    return Plan(device).ops if device.type == "cuda" and why_no_kernels(device) is None else Ops()


@dataclass(frozen=True)
class PlannedOps(Ops):
    """Ops that each ask a plan what to run."""

    plan: "Plan" = field(kw_only=True)

    def task(
        self, function: Callable[[], Result], reads: Sequence[Tensor], writes: Sequence[Tensor], stream: Hashable = None
    ) -> Result:
        return self.plan.runner.task(function, reads, writes, stream)


class Runner:
    """Runs a plan's ops and tasks, at once and on the current stream. Subclasses take over for one run of a step."""

    def __init__(self, plan: "Plan") -> None:
        self.plan = plan

    def op(self, name: str, args: Sequence[Any]) -> Any:
        return self.plan.choose(name, args)(*args)

    def task(
        self, function: Callable[[], Result], reads: Sequence[Tensor], writes: Sequence[Tensor], stream: Hashable
    ) -> Result:
        return function()

    @contextmanager
    def in_charge(self) -> Iterator[None]:
        before, self.plan.runner = self.plan.runner, self
        try:
            yield
        finally:
            self.plan.runner = before


class Plan:
    """When an op first meets a layout of arguments, its implementations are tried, and the fastest right one runs.

    Args:
        device: where the ops run.
        required: every kernel runs, or raises.
        unsupported_reason: why no kernel is to be tried.
        progress: whether to show a bar while kernels compile.
        tunes: search all of each kernel's tiles, and replace what the cache holds.
    """

    def __init__(
        self,
        device: torch.device,
        required: bool = False,
        unsupported_reason: str | None = None,
        *,
        progress: bool = False,
        tunes: bool = False,
    ) -> None:
        self.device, self.progress, self.tunes = device, progress, tunes
        self.may_branch = device.type == "cuda"
        self.compiles = device.type == "cuda" and not unsupported_reason
        self.cache = PlanCache(device)
        self.findings: dict[str, Finding] = {}  # by signature, in the order of a step
        self.graph_finding: Finding | None = None  # of the step that was captured last
        self.runner = Runner(self)
        self.of_all_ranks: Callable[[Any], list[Any]] = lambda value: [value]
        self.ops = PlannedOps(**{name: partial(self._run, name) for name in OPS}, plan=self)
        self._required, self._unsupported_reason = required, unsupported_reason
        self._may_loop = device.type == "cuda"  # on a CPU the twins decide that by size
        self._recorded: Mapping[str, str] = {}
        self._reported: set[str] = set()
        self._chosen: dict[Hashable, Op] = {}

    def record(self) -> dict[str, Any]:
        """The choices, for a checkpoint."""
        choices = {signature: finding.choice for signature, finding in self.findings.items()}
        return {"setting": self.cache.setting, "choices": {**self._recorded, **choices}}

    def follow(self, record: Mapping[str, Any]) -> None:
        """Repeat a saved run's choices, whatever the timings say now, so that it resumes bit for bit."""
        if record.get("setting") == self.cache.setting:
            self._recorded = record["choices"]
        elif record.get("choices"):
            _warn(
                "this run was saved on another GPU or with another version of fastgman, torch or Triton. "
                "Its kernels are chosen afresh, so its rounding may differ from here on"
            )

    def choose(self, name: str, args: Sequence[Any]) -> Op:
        """What runs an op on such arguments. The first call for each layout may compile kernels and try them."""
        key = name, *map(quick_key, args)
        if key not in self._chosen:
            if is_capturing(self.device):  # a trial waits for the device, which would break the caller's capture
                return TWINS[name]
            signature = signature_of(name, args)
            if signature not in self.findings:
                with deterministic_mode(self.device, user_code=False), seeded(None, self.device):
                    self.findings[signature] = self._decide(name, signature, args)
            self._chosen[key] = implementation(name, self.findings[signature].choice)
        return self._chosen[key]

    def known(self, signature: str) -> Finding | None:
        """The finding for a call, unless it needs a trial."""
        cached = None if self.tunes else self.cache.findings.get(self._cache_key(signature))
        return self.findings.get(signature, cached)

    def _run(self, name: str, *args: Any) -> Any:
        return self.runner.op(name, args)

    def _cache_key(self, signature: str) -> str:
        return f"{signature} without kernels" if self._unsupported_reason else signature

    def _decide(self, name: str, signature: str, args: Sequence[Any]) -> Finding:
        if (finding := self.known(signature)) is None:
            finding, lasts = self._try(name, args)
            if lasts:
                finding = self.cache.settle(self._cache_key(signature), finding, overwrite=self.tunes)
        if self._required and finding.error is not None:
            kernels = filter(is_kernel, finding.microseconds)
            finding = finding._replace(choice=min(kernels, key=finding.microseconds.__getitem__, default=KERNEL))
            finding = finding._replace(reason=None)
        if (recorded := self._recorded.get(signature, finding.choice)) != finding.choice:
            finding = self._as_recorded(name, args, finding, recorded)
        # Ranks share their gradients, so only Adam's rounding could make their weights differ.
        if name == "adam" and len(set(self.of_all_ranks(finding.choice))) > 1:
            finding = finding._replace(choice=TWIN, reason="another rank runs the twin")
        return finding

    def _as_recorded(self, name: str, args: Sequence[Any], finding: Finding, recorded: str) -> Finding:
        """A checkpoint's choice stands, unless it is a kernel that is not right here."""
        if not is_kernel(recorded):
            return finding if self._required else finding._replace(choice=recorded, reason="the checkpoint chose it")
        if finding.error is None:
            return finding
        if recorded != KERNEL and recorded not in finding.microseconds:  # it was tuned under another cache
            try:
                Trial(TWINS[name], args).error_of(implementation(name, recorded))
            except Exception as fault:  # compilers and drivers raise errors of many types
                self._report(name, f"the checkpoint's tile for the kernel {name} cannot be used: {summary_of(fault)}")
                return finding
        return finding._replace(choice=recorded, reason=None)

    def _try(self, name: str, args: Sequence[Any]) -> tuple[Finding, bool]:
        """Also says whether the finding may be cached. A fault is met, and named, again in each run."""
        error, reason = None, self._unsupported_reason
        choices = [TWIN, LOOPED_TWIN] if self._may_loop and can_loop(name, args) else [TWIN]
        try:
            trial = Trial(TWINS[name], args)
            if not reason:
                error = trial.error_of(implementation(name, KERNEL))
                choices += [KERNEL, *other_tiles(name, args, self.tunes)]
        except NoKernelError as limit:
            reason = f"the kernel does not cover this: {limit}"
        except torch.OutOfMemoryError:  # a trial holds several copies of its arguments
            if self._required:
                raise
            return self._without_kernel(name, "there is too little memory to check it"), False
        except Exception as fault:  # compilers and drivers raise errors of many types
            return self._without_kernel(name, summary_of(fault)), False
        if self._required and interprets():
            return Finding(TWIN if reason else KERNEL, {}, error, reason), False

        times, rejected = _timings(trial, name, choices)
        choice = min(times, key=times.__getitem__, default=TWIN)
        untimed = [each for each in (KERNEL, TWIN) if each in rejected]
        if untimed and not reason:
            choice = KERNEL if self._required else choice
            reason = f"the {untimed[0]} of {name} cannot be timed: {rejected[untimed[0]]}"
            self._report(name, f"{reason}. The {choice} runs, and may not be the faster")
        elif not reason and not is_kernel(choice):
            reason = "the kernel is slower"
        return Finding(choice, times, error, reason, rejected), not untimed

    def _without_kernel(self, name: str, fault: str) -> Finding:
        problem = f"the Triton kernel {name} cannot be used: {fault}"
        if self._required:
            raise RunError(problem)
        self._report(name, f"{problem}. Its torch twin runs instead.")
        return Finding(TWIN, {}, reason=problem)

    def _report(self, name: str, problem: str) -> None:
        """Once for each op, whatever its layouts."""
        if name not in self._reported:
            self._reported.add(name)
            _warn(problem)


def _timings(trial: Trial, name: str, choices: list[str]) -> tuple[dict[str, float], dict[str, str]]:
    """Each choice's microseconds, or why it has none. A kernel on another tile must first agree with the twin."""
    times, rejected = {}, {}
    for choice in choices:
        try:
            op = implementation(name, choice)
            if is_kernel(choice) and choice != KERNEL:
                trial.error_of(op)
            times[choice] = round(trial.microseconds_of(op), 2)
        except Exception as fault:  # a failed capture, too little memory, or a tile that is wrong or does not build
            rejected[choice] = summary_of(fault)
    return times, rejected


def _warn(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=3)
