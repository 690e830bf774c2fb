"""What trials have found, kept on disk for one device, one set of versions and one state of fastgman's code."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from functools import cache, cached_property
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

import torch

from ...errors import RunError
from ...utils.cache import cache_folder
from ...utils.devices import device_name
from ...utils.files import replacing
from ...utils.locks import file_lock
from ...utils.version import installed_versions

_LOCK_SECONDS = 5
_PACKAGE = Path(__file__).parents[2]


class Finding(NamedTuple):
    """The outcome of a trial: of one op on arguments of one layout, or of the forms of one step's graph."""

    choice: str
    microseconds: dict[str, float]  # of each candidate that was right
    error: float | None = None  # the kernel's, if it was right
    reason: str | None = None  # why the choice is not the kernel, or not the graph with branches
    rejected: Mapping[str, str] = {}  # why each other candidate dropped out


def setting_of(device: torch.device) -> str:
    """Findings hold wherever this is the same."""
    versions = [installed_versions().get(package) for package in ("torch", "triton")]
    parts = [device_name(device), torch.backends.cudnn.version(), versions, _digest_of_sources()]
    return sha256(json.dumps(parts).encode()).hexdigest()[:16]


@cache
def _digest_of_sources() -> str:
    """Of the whole package, so that no formula is missed wherever it moves. In a checkout, kernels/ is a link."""
    tree = os.walk(_PACKAGE, followlinks=True)
    sources = sorted(Path(folder, name) for folder, _, names in tree for name in names if name.endswith(".py"))
    digest = sha256()
    for source in filter(Path.is_file, sources):  # an editor's lock file is a link to nowhere
        digest.update(source.read_bytes())
    return digest.hexdigest()


class PlanCache:
    """The findings of one setting, in one JSON file. A file that is damaged or cannot be written only costs time."""

    def __init__(self, device: torch.device) -> None:
        self.setting = setting_of(device)
        self.path = cache_folder() / "plans" / f"{self.setting}.json"

    @cached_property
    def findings(self) -> dict[str, Finding]:
        """By signature. The file is read once, and again only to add to it."""
        return self._read()

    def settle(self, signature: str, finding: Finding, overwrite: bool = False) -> Finding:
        """Store a finding. Unless `overwrite`, one from a quicker process stands, since all should run one plan."""
        with suppress(OSError, RunError), file_lock(self.path.with_suffix(".lock"), _LOCK_SECONDS):
            self.findings = findings = self._read()
            if overwrite or signature not in findings:
                findings[signature] = finding
            finding = findings[signature]
            with replacing(self.path) as file:
                file.write(json.dumps({each: found._asdict() for each, found in findings.items()}, indent=1).encode())
        return finding

    def _read(self) -> dict[str, Finding]:
        try:
            return {each: Finding(**finding) for each, finding in json.loads(self.path.read_bytes()).items()}
        except (OSError, ValueError, TypeError, AttributeError):
            return {}
