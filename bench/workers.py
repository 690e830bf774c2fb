"""A process for each contender, which does nothing until it is asked. A crash there costs only that contender."""

import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch

from .contenders import Ours, Rival, contender_for
from .timing import wait
from .workloads import TINY

_GPU_BYTES_EACH = 5 * 2**29  # a CUDA context and a workload
_contender: Ours | Rival  # in a worker's process


class Worker:
    def __init__(self, workload: str, name: str, device: torch.device) -> None:
        self.workload, self.name = workload, name
        # A fork saves each worker the seconds of its imports, but CUDA does not survive one.
        context = multiprocessing.get_context("spawn" if device.type == "cuda" else "forkserver")
        context.set_forkserver_preload([__name__, "torch._dynamo"])
        self._process = ProcessPoolExecutor(1, context)
        self._built = self._process.submit(_build, workload, name, device)

    def wait_until_built(self) -> None:
        """On a GPU that includes compiling, which all workers do side by side."""
        self._built.result()

    def ask(self, measure: Callable[..., Any], *args: Any) -> Any:
        """`measure(step, *args)`, in the worker's process."""
        return self._process.submit(_measure, measure, *args).result()

    def settle(self) -> Any:
        self.wait_until_built()
        return self._process.submit(_settle).result()

    def close(self) -> None:
        self._process.shutdown(cancel_futures=True)


def most_workers(device: torch.device) -> int:
    """How many may be alive at once, unless one workload alone has more contenders."""
    if device.type != "cuda":
        return 1
    return min(2 * cores(), max(torch.cuda.get_device_properties(device).total_memory // _GPU_BYTES_EACH, 1))


def cores() -> int:
    return len(os.sched_getaffinity(0))


def _build(workload: str, name: str, device: torch.device) -> None:
    global _contender
    if device.type == "cuda":  # Every core has a worker of its own.
        os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
        torch.set_num_threads(1)
    _contender = contender_for(workload, name, device)
    if device.type == "cuda" or TINY:
        _contender.compile()
        wait()
        torch.cuda.empty_cache()


def _settle() -> Any:
    return _contender.settle()


def _measure(measure: Callable[..., Any], *args: Any) -> Any:
    return measure(_contender.step, *args)
