"""What a step runs on this machine, and why."""

import re
from dataclasses import replace
from typing import Any

import torch

from ..data.feeds import Resident
from ..engine.dispatch.availability import why_no_kernels
from ..engine.dispatch.implementations import KERNEL, LOOPED_TWIN, TWIN, is_kernel
from ..engine.dispatch.plan import Plan
from ..engine.step import Engine
from ..errors import SettingError
from ..models.spec import RunSpec
from ..models.state import initial_state
from ..training.health import explaining_exhaustion
from ..utils.devices import deterministic_mode, device_name
from ..utils.tables import aligned
from ..utils.version import installed_versions


def examine(
    spec: RunSpec, device: torch.device, afresh: bool = False, tune: bool = False, progress: bool = False
) -> dict[str, Any]:
    """Take a step on noise, and report the plan's findings. `afresh` forgets the plan first; `tune` searches tiles."""
    unsupported_reason = why_no_kernels(device)
    if tune and unsupported_reason:
        raise SettingError(f"--tune has no kernel to tune: {unsupported_reason}")
    plan = Plan(device, unsupported_reason=unsupported_reason, progress=progress, tunes=tune)
    on_gpu = device.type == "cuda"
    if afresh or not on_gpu:  # training on a CPU has no plan, so this one only holds timings
        plan.cache.path.unlink(missing_ok=True)
    if not on_gpu:  # further updates only repeat the ops
        spec = replace(spec, config=replace(spec.config, critic_steps=1))
    dtype = spec.compute_dtype(device)
    with deterministic_mode(device, user_code=False), explaining_exhaustion(spec.config):
        Engine(spec, _noise(spec, plan), initial_state(spec), dtype, plan.ops).step()
    cuda = {"cuda": torch.version.cuda, "cudnn": torch.backends.cudnn.version()} if on_gpu else {}
    return {
        "device": f"{device} ({device_name(device)}, {torch.get_num_threads()} CPU threads)",
        "versions": installed_versions() | cuda,
        "precision": str(dtype).removeprefix("torch."),
        "unsupported_reason": unsupported_reason,
        "plan": str(plan.cache.path) if on_gpu else None,
        "graph": plan.graph_finding._asdict() if plan.graph_finding else None,
        "ops": {signature: finding._asdict() for signature, finding in plan.findings.items()},
    }


def _noise(spec: RunSpec, plan: Plan) -> Resident:
    count, device = spec.config.images_per_step, plan.device
    images = torch.randint(256, (count, *spec.shape), dtype=torch.uint8, device=device)
    labels = torch.arange(count) % len(spec.classes) if spec.classes else None
    return Resident(images, spec.config, plan.ops, labels=labels)


def as_text(report: dict[str, Any]) -> str:
    """What `examine` returns, as two tables and a line for each candidate that dropped out."""
    unsupported_reason = report["unsupported_reason"]
    about = [
        ["device", report["device"]],
        ["versions", ", ".join(f"{name} {version}" for name, version in report["versions"].items())],
        ["precision", report["precision"]],
        ["kernels", f"none: {unsupported_reason}" if unsupported_reason else "available"],
        ["plan", report["plan"] or "none"],
        ["graph", _graph_in_words(report["graph"]) if report["graph"] else "none"],
    ]
    timed = ("kernel µs", "other tile µs", "twin µs", "looped twin µs")
    rows = [["op", "input", "runs", *timed, "kernel's error", "why not the kernel"]]
    notes = []
    for signature, found in report["ops"].items():
        name, shape = signature.partition("(")[0], _first_shape(signature)
        error = "-" if found["error"] is None else f"{found['error']:.1e}"
        reason = "see above" if unsupported_reason else found["reason"] or ""
        rows.append([name, shape, found["choice"], *_times(found["microseconds"]), error, reason])
        notes += [f"{name} on {shape} cannot use {choice}: {why}" for choice, why in found["rejected"].items()]
    return "\n\n".join(filter(None, (aligned(about), aligned(rows), "\n".join(notes))))


def _graph_in_words(found: dict[str, Any]) -> str:
    times = ", ".join(f"{form} {microseconds:,.1f} µs" for form, microseconds in found["microseconds"].items())
    return f"{found['choice']} ({times or found['reason']})"


def _times(microseconds: dict[str, float]) -> list[str]:
    """Of the kernel on its rule's tile, the kernel on the best other tile, and the two twins."""
    other_tiles = [time for choice, time in microseconds.items() if is_kernel(choice) and choice != KERNEL]
    kernels = microseconds.get(KERNEL), min(other_tiles, default=None)
    times = *kernels, microseconds.get(TWIN), microseconds.get(LOOPED_TWIN)
    return ["-" if time is None else f"{time:,.1f}" for time in times]


def _first_shape(signature: str) -> str:
    found = re.search(r"\[(\d[\d,]*)", signature)
    return found[1].replace(",", "×") if found else "-"
