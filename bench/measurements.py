"""Gathering the benchmarks' measurements, in a file that is rewritten after each."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from .provenance import provenance
from .workloads import EVERY_WORKLOAD

Row = dict[str, Any]
PARTS = {"steps": list, "floors": dict, "features": list, "profiles": dict, "ops": dict}


class Measurements:
    def __init__(self, path: Path | None, details: bool = False) -> None:
        self.path, self.details = path, details
        about = provenance()
        self.results: Row = about | {name: empty() for name, empty in PARTS.items()}
        if path and path.exists():
            earlier = json.loads(path.read_text("utf-8"))
            if all(earlier.get(key) == value for key, value in about.items() if key != "date"):
                self.results |= {name: earlier[name] for name in PARTS}

    def add_times(self, workload: str, contender: str, milliseconds: list[float]) -> None:
        config = EVERY_WORKLOAD[workload].config
        q1, median, q3 = np.quantile(milliseconds, (0.25, 0.5, 0.75)).round(4).tolist()
        rate = round(1e3 * config.critic_steps * config.images_per_step / median)
        self.add_notes(workload, contender, q1_ms=q1, median_ms=median, q3_ms=q3, images_per_second=rate)

    def add_notes(self, workload: str, contender: str, **notes: Any) -> None:
        self._update("steps", {"workload": workload, "contender": contender}, notes)

    def add_feature(self, row: Row) -> None:
        """The row has a feature, a size, its ms, what it stands beside, and its time over that."""
        self._update("features", {"feature": row["feature"], "size": row["size"]}, row)

    def add(self, part: str, workload: str, found: Any) -> None:
        self.results[part][workload] = found
        self._write()

    def _update(self, part: str, names: Row, figures: Row) -> None:
        rows = self.results[part]
        row = next((row for row in rows if names.items() <= row.items()), None)
        if row is None:
            rows.append(row := dict(names))
        row |= figures
        self._write()

    def _write(self) -> None:
        if self.path:
            self.path.write_text(json.dumps(self.results, indent=1) + "\n")
