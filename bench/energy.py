"""A GPU's energy, from NVML."""

from collections.abc import Callable

import pynvml
import torch

from .timing import seconds_of, wait

_SECONDS = 2  # the counter moves every 20 to 100 ms


def joules_of(step: Callable[[], object], device: torch.device) -> float | None:
    """For one step, or None where there is no reading."""
    if device.type != "cuda":
        return None
    count = max(round(_SECONDS / seconds_of(step, least=0.05)), 1)
    try:
        pynvml.nvmlInit()
        gpu = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties(device).uuid}")
        before = pynvml.nvmlDeviceGetTotalEnergyConsumption(gpu)
        for _ in range(count):
            step()
        wait()
        return (pynvml.nvmlDeviceGetTotalEnergyConsumption(gpu) - before) / 1e3 / count or None
    except pynvml.NVMLError:
        return None
