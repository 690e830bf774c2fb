"""One contender in a process of its own: python -m bench.fresh WORKLOAD CONTENDER. Prints what it measured as JSON."""

import json
import sys
import time
from pathlib import Path

import torch

from fastgman import Trainer
from fastgman.utils.devices import choose_device

from .flavours import flavours
from .stock import rival
from .timing import wait
from .workloads import WORKLOADS, images_for


def resident_peak() -> int:
    """Not getrusage's, which starts from the parent's."""
    return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])


def main(workload: str, contender: str) -> None:
    spec, device, imported = WORKLOADS[workload], choose_device(None), resident_peak()
    images, flavour = images_for(spec), flavours(device).get(contender)
    runner = rival(spec, images, flavour, device) if flavour else Trainer(images, spec.config, progress=False)
    runner.step()
    wait()
    first_step = time.time()
    for _ in range(2):
        runner.step()
    peak = torch.cuda.max_memory_allocated() if device.type == "cuda" else resident_peak() - imported
    print(json.dumps({"first_step_at": first_step, "peak_bytes": peak}))


if __name__ == "__main__":
    main(*sys.argv[1:])
