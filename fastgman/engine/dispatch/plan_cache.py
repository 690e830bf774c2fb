"""What trials have found, kept on disk for one device, one set of versions and one state of the ops' code."""

import json
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

import torch
from filelock import FileLock

from ...errors import RunError
from ...utils.cache import cache_folder
from ...utils.devices import device_name
from ...utils.files import replacing
from ...utils.version import installed_versions


class Finding(NamedTuple):
    """Of one op on arguments of one layout."""

    choice: str
    microseconds: dict[str, float]  # of each implementation that was right
    error: float | None  # the kernel's
    reason: str | None  # why the kernel is not the choice


def setting_of(device: torch.device) -> str:
    """Findings hold wherever this is the same."""
    versions = [installed_versions().get(package) for package in ("torch", "triton")]
    digest = sha256(json.dumps([device_name(device), torch.backends.cudnn.version(), versions]).encode())
    package = Path(__file__).parents[2]
    for pattern in ("ops/**/*.py", "kernels/*.py", "engine/dispatch/trials.py", "method/*.py"):
        for source in sorted(package.glob(pattern)):
            digest.update(source.read_bytes())
    return digest.hexdigest()[:16]


class PlanCache:
    def __init__(self, device: torch.device) -> None:
        self.setting = setting_of(device)
        self.path = cache_folder() / "plans" / f"{self.setting}.json"

    def read(self) -> dict[str, Finding]:
        try:
            return {call: Finding(**finding) for call, finding in json.loads(self.path.read_bytes()).items()}
        except (OSError, ValueError, TypeError, AttributeError):  # without a cache it is only slower
            return {}

    def settle(self, call: str, finding: Finding) -> Finding:
        """Store a finding, unless another process has been quicker: all should run the same plan."""
        with suppress(OSError, RunError), FileLock(self.path.with_suffix(".lock")):
            findings = self.read()
            finding = findings.setdefault(call, finding)
            with replacing(self.path) as file:
                file.write(json.dumps({each: found._asdict() for each, found in findings.items()}, indent=1).encode())
        return finding
