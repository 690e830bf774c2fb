"""What a step runs on this machine, and why."""

import re
from dataclasses import replace
from typing import Any

import torch

from ..data.feeds import Resident
from ..engine.dispatch.availability import why_no_kernels
from ..engine.dispatch.implementations import KERNEL, LOOPED_TWIN, TWIN
from ..engine.dispatch.plan import Plan
from ..engine.step import Engine
from ..models.spec import RunSpec
from ..models.state import initial_state
from ..training.health import explaining_exhaustion
from ..utils.devices import deterministic_mode, device_name
from ..utils.tables import aligned
from ..utils.version import installed_versions


def examine(spec: RunSpec, device: torch.device, afresh: bool = False) -> dict[str, Any]:
    """Take a step on noise, with a trial of each op unless the plan on disk has one and it is not `afresh`."""
    plan = Plan(device, unsupported_reason=(unsupported_reason := why_no_kernels(device)))
    if afresh or device.type != "cuda":  # training on a CPU has no plan, so this one only holds timings
        plan.cache.path.unlink(missing_ok=True)
    spec = replace(spec, config=(config := replace(spec.config, critic_steps=1)))
    dtype = spec.compute_dtype(device)
    with deterministic_mode(device), explaining_exhaustion(config):
        images = torch.randint(256, (config.images_per_step, *spec.shape), dtype=torch.uint8, device=device)
        Engine(spec, Resident(images, config, plan.ops), initial_state(spec), dtype, plan.ops).step()
    cuda = {"cuda": torch.version.cuda, "cudnn": torch.backends.cudnn.version()} if device.type == "cuda" else {}
    return {
        "device": f"{device} ({device_name(device)}, {torch.get_num_threads()} CPU threads)",
        "versions": installed_versions() | cuda,
        "precision": str(dtype).removeprefix("torch."),
        "obstacle": unsupported_reason,
        "plan": str(plan.cache.path) if device.type == "cuda" else None,
        "ops": {call: finding._asdict() for call, finding in plan.findings.items()},
    }


def as_text(report: dict[str, Any]) -> str:
    about = [
        ["device", report["device"]],
        ["versions", ", ".join(f"{name} {version}" for name, version in report["versions"].items())],
        ["precision", report["precision"]],
        ["kernels", f"none: {report['obstacle']}" if report["obstacle"] else "available"],
        ["plan", report["plan"] or "none"],
    ]
    timed = (KERNEL, TWIN, LOOPED_TWIN)
    rows = [["op", "input", "runs", *(f"{name} µs" for name in timed), "kernel's error", "why not the kernel"]]
    for call, found in report["ops"].items():
        times = (f"{found['microseconds'][name]:,.1f}" if name in found["microseconds"] else "-" for name in timed)
        error = "-" if found["error"] is None else f"{found['error']:.1e}"
        reason = "see above" if report["obstacle"] else found["reason"] or ""
        rows.append([call.partition("(")[0], _first_shape(call), found["choice"], *times, error, reason])
    return f"{aligned(about)}\n\n{aligned(rows)}"


def _first_shape(call: str) -> str:
    found = re.search(r"\[(\d[\d,]*)", call)
    return found[1].replace(",", "×") if found else "-"
