"""What a result was measured on: the hardware, the versions and the code."""

from datetime import UTC, datetime
from hashlib import sha256
from pathlib import Path
from typing import Any

import pynvml
import torch

from fastgman.utils.version import installed_versions

ROOT = Path(__file__).parents[1]
_CODE = ("fastgman", "kernels", "bench", "tests")


def code_hash() -> str:
    """Of every Python file's path and contents. It needs no git, and a change to docs or results leaves it alone."""
    digest = sha256()
    for path in sorted({path.resolve() for folder in _CODE for path in (ROOT / folder).rglob("*.py")}):
        digest.update(path.relative_to(ROOT.resolve()).as_posix().encode() + b"\0" + path.read_bytes() + b"\0")
    return digest.hexdigest()[:16]


def provenance() -> dict[str, Any]:
    return {
        "date": datetime.now(UTC).date().isoformat(),
        "code_hash": code_hash(),
        "gpu": _gpu() if torch.cuda.is_available() else None,
        "cpu": {"capability": torch.backends.cpu.get_cpu_capability(), "threads": torch.get_num_threads()},
        "versions": installed_versions(),
    }


def _gpu() -> dict[str, Any]:
    try:
        pynvml.nvmlInit()
        driver = pynvml.nvmlSystemGetDriverVersion()
    except pynvml.NVMLError:
        driver = None
    gpu = torch.cuda.get_device_properties(torch.cuda.current_device())
    return {
        "name": gpu.name,
        "capability": f"{gpu.major}.{gpu.minor}",
        "memory_bytes": gpu.total_memory,
        "driver": driver,
        "cuda": torch.version.cuda,
        "cudnn": torch.backends.cudnn.version(),
    }
