"""Timing a call outside pytest-benchmark."""

from collections.abc import Callable
from time import perf_counter

import torch


def wait() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def seconds_of(call: Callable[[], object], least: float) -> float:
    """The mean of as many calls as fill `least` seconds, after one that may compile or capture."""
    call()
    wait()
    started, calls = perf_counter(), 0
    while not calls or perf_counter() - started < least:
        call()
        calls += 1
    wait()
    return (perf_counter() - started) / calls
