"""Timing a call, whole or by kernel."""

from collections.abc import Callable
from time import perf_counter
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

Call = Callable[[], object]


def wait() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def seconds_of(call: Call, least: float, warm: bool = False) -> float:
    """The mean of as many calls as fill `least` seconds. Unless `warm`, one that may compile or capture comes first."""
    if not warm:
        call()
    wait()
    started, calls = perf_counter(), 0
    while not calls or perf_counter() - started < least:
        call()
        calls += 1
    wait()
    return (perf_counter() - started) / calls


def rounds_of(step: Call, steps: int, seconds: float) -> list[float]:
    """Milliseconds for a step, in each of as many rounds of `steps` as fill the seconds."""
    wait()
    rounds, began = [], perf_counter()
    while not rounds or perf_counter() - began < seconds:
        started = perf_counter()
        for _ in range(steps):
            step()
        wait()
        rounds.append(1e3 * (perf_counter() - started) / steps)
    return rounds


def profile_of(step: Call, steps: int) -> list[dict[str, Any]]:
    """Each kernel's launches and microseconds in a step, the longest first. On a CPU they are torch's ops."""
    cuda = torch.cuda.is_available()
    with profile(activities=[ProfilerActivity.CUDA if cuda else ProfilerActivity.CPU]) as recording:
        for _ in range(steps):
            step()
        wait()
    events = [each for each in recording.key_averages() if each.device_type.name == ("CUDA" if cuda else "CPU")]
    rows = [
        {
            "kernel": each.key[:80],
            "launches": round(each.count / steps, 1),
            "us": round((each.self_device_time_total if cuda else each.self_cpu_time_total) / steps, 1),
        }
        for each in events
    ]
    return sorted(rows, key=lambda row: -row["us"])
