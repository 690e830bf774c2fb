"""Compiling a step's kernels side by side, before their trials need them one at a time.

Threads are enough: Triton holds the GIL only while it reads a kernel's Python, which is about a fifth of a compile.
"""

import warnings
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from contextvars import copy_context
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from ...ops import Result
from ..graph import Step
from . import availability
from .implementations import KERNEL, TWINS, implementation, other_tiles
from .plan import Runner
from .signatures import signature_of

_QUIET_SECONDS = 0.5  # before the bar appears


class Rehearsal(Runner):
    """One run of a step, in which each kernel that the plan has yet to try starts to compile while its twin runs."""

    def run(self, step: Step) -> list[str]:
        """Returns the signatures of the step's ops and tasks, once every compile has ended."""
        self._signatures: list[str] = []
        self._compiler: _Compiler | None = None
        # Triton 3.6 changes the warning filters as it compiles, and its threads do not put them back in order.
        with warnings.catch_warnings(), self.in_charge():
            try:
                step()
            finally:
                if self._compiler:
                    self._compiler.finish()
        return self._signatures

    def op(self, name: str, args: Sequence[Any]) -> Any:
        signature = signature_of(name, args)
        is_new = signature not in self._signatures
        self._signatures.append(signature)
        if finding := self.plan.known(signature):
            return implementation(name, finding.choice)(*args)
        if is_new and self.plan.compiles:
            with suppress(Exception):  # the trial will meet the same fault, and name it
                self._compiler = self._compiler or _Compiler(self.plan.device, self.plan.progress)
                for choice in (KERNEL, *other_tiles(name, args, self.plan.tunes)):
                    self._compiler.start(implementation(name, choice), args)
        return TWINS[name](*args)

    def task(
        self, function: Callable[[], Result], reads: Sequence[Tensor], writes: Sequence[Tensor], stream: Hashable
    ) -> Result:
        self._signatures.append(signature_of("task", (*reads, *writes)))
        return function()


class _Compiler(ThreadPoolExecutor):
    """The executor of Triton's AsyncCompileMode, which also builds each kernel's launcher and counts progress."""

    def __init__(self, device: torch.device, progress: bool) -> None:
        # A kernel asks the current device which instructions it has, and each thread has a current device of its own.
        on_this_gpu = partial(torch.cuda.set_device, torch.cuda.current_device()) if device.type == "cuda" else None
        super().__init__(initializer=on_this_gpu)
        self._triton = import_module("triton")
        self._mode = self._triton.AsyncCompileMode(self, ignore_errors=True)
        self._context = copy_context()  # outside it, launches run and compile as ever
        self._context.run(availability.kernel_module("launching").compile_only.set, True)
        self._context.run(self._mode.__enter__)
        self._bar = tqdm(
            desc="compiling kernels", total=0, unit="kernel", leave=False, delay=_QUIET_SECONDS, disable=not progress
        )

    def start(self, kernel: Callable[..., Any], args: Sequence[Any]) -> None:
        """Compile what this call would launch, and launch nothing."""
        with suppress(Exception):  # such as a tile that does not fit these arguments
            self._context.run(kernel, *args)

    def submit(self, build: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        self._bar.total = (self._bar.total or 0) + 1
        future = super().submit(self._built, build)
        future.add_done_callback(lambda _: self._bar.update())
        return future

    def finish(self) -> None:
        """Wait, and hand the kernels to Triton's cache."""
        with closing(self._bar), self:
            self._context.run(self._mode.__exit__, None, None, None)

    def _built(self, build: Callable[[], Any]) -> Any:
        try:
            kernel = build()
        except Exception:  # Triton would keep the error for good, so rule out one that came from the threads
            kernel = build()
        # Triton 3.6 compiles a launcher in C for each kernel, which takes as long again. This leaves it on the disk.
        with suppress(Exception):
            self._triton.runtime.driver.active.launcher_cls(kernel.src, kernel.metadata)
        return kernel
