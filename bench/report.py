"""The benchmarks' measurements: gathering them, and showing them as tables, JSON and a plot."""

import json
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import quantiles
from typing import Any

import numpy as np

from fastgman.cli.doctor import as_text
from fastgman.runs.charts import Line, chart
from fastgman.utils.tables import aligned

from .contenders import LADDER, OURS
from .flavours import EAGER
from .provenance import provenance
from .workloads import BY_COUNT, EVERY_WORKLOAD

Row = dict[str, Any]


class Measurements:
    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._times: dict[tuple[str, str], list[float]] = defaultdict(list)
        self._notes: dict[tuple[str, str], Row] = defaultdict(dict)
        self._floors: Row = {}
        self._ops: Row = {}
        self._features: list[Row] = []

    def add_step(self, workload: str, contender: str, milliseconds: list[float] | None = None, **notes: Any) -> None:
        self._times[workload, contender] += milliseconds or []
        self._notes[workload, contender] |= notes
        self._write()

    def add_workload(self, workload: str, floor: Row, ops: Row) -> None:
        self._floors[workload], self._ops[workload] = floor, ops | {"plan": None}  # a path of this machine
        self._write()

    def add_feature(self, row: Row) -> None:
        self._features.append(row)
        self._write()

    def tables(self) -> Iterator[tuple[str, str]]:
        for workload, ops in list(self._ops.items())[:1]:
            yield f"each op of {workload}", as_text(ops)
        if self._features:
            rows = [
                [row["feature"], row["size"], f"{row['ms']:,.3f}", row["beside"] or "", _cell(row["ratio"], ".2f")]
                for row in self._features
            ]
            yield "features", aligned([["feature", "size", "ms", "beside", "time over that"], *rows])
        if rows := self._rows():
            yield "every contender", aligned(self._contenders(rows))
            yield "summary", aligned(self._summary(rows))

    def _rows(self) -> list[Row]:
        rows = []
        for (workload, contender), times in self._times.items():
            row, config = {"workload": workload, "contender": contender}, EVERY_WORKLOAD[workload].config
            if times:
                row |= {
                    n: round(ms, 4) for n, ms in zip(("q1_ms", "median_ms", "q3_ms"), quantiles(times), strict=True)
                }
                row["images_per_second"] = round(1e3 * config.critic_steps * config.images_per_step / row["median_ms"])
            rows.append(row | self._notes[workload, contender])
        return rows

    def _contenders(self, rows: list[Row]) -> list[list[str]]:
        columns = {
            "median_ms": ",.3f", "q1_ms": ",.3f", "q3_ms": ",.3f", "images_per_second": ",",
            "joules_per_1000_images": ".3g", "peak_mib": ",", "first_start_seconds": ".1f", "start_seconds": ".1f",
        }  # fmt: skip
        places = {workload: place for place, workload in enumerate(EVERY_WORKLOAD)}
        ordered = sorted(rows, key=lambda row: (places[row["workload"]], row.get("median_ms", 0)))
        cells = [
            [row["workload"], row["contender"], *(_cell(row.get(k), f) for k, f in columns.items())] for row in ordered
        ]
        return [["workload", "contender", *(name.replace("_", " ") for name in columns)], *cells]

    def _summary(self, rows: list[Row]) -> list[list[str]]:
        table = [["workload", "ms", "best stock", "its ms", "ratio", "eager ms", "ratio", "operations ms", "bytes ms"]]
        for workload, times in _medians(rows).items():
            if (ours := times.get(OURS)) and (best := _best_stock(times)):
                pairs = [(times.get(name), times.get(name, 0) / ours or None) for name in (best, EAGER.name)]
                floors = [self._floors.get(workload, {}).get(f"{name}_ms") for name in ("operations", "bytes")]
                figures = [cell for ms, ratio in pairs for cell in (_cell(ms, ",.3f"), _cell(ratio, ".2f"))]
                table.append([workload, f"{ours:,.3f}", best, *figures, *(_cell(ms, ",.3f") for ms in floors)])
        return table

    def _write(self) -> None:
        if self._path:
            parts = {"steps": self._rows(), "floors": self._floors, "features": self._features, "ops": self._ops}
            self._path.write_text(json.dumps(provenance() | parts, indent=1) + "\n")

    def plot(self) -> None:
        """Step time against N, beside the results file."""
        medians = {
            EVERY_WORKLOAD[w].config.discriminators: t for w, t in _medians(self._rows()).items() if w in BY_COUNT
        }
        if self._path and len(medians) > 1:
            curves = {
                OURS: [times[OURS] for times in medians.values()],
                "best stock": [times.get(_best_stock(times), np.nan) for times in medians.values()],
                EAGER.name: [times.get(EAGER.name, np.nan) for times in medians.values()],
            }
            lines = {name: Line(np.array(list(medians)), np.array(ms)) for name, ms in curves.items()}
            png = chart(lines, list(lines), "discriminators, with 16 images each", "ms for a step")
            self._path.with_name(f"{self._path.stem}-by-count.png").write_bytes(png)


def _medians(rows: list[Row]) -> dict[str, dict[str, float]]:
    medians: dict[str, dict[str, float]] = defaultdict(dict)
    for row in (row for row in rows if "median_ms" in row):
        medians[row["workload"]][row["contender"]] = row["median_ms"]
    return medians


def _best_stock(times: dict[str, float]) -> str:
    return min((name for name in times if name != OURS and name not in LADDER), key=times.__getitem__, default="")


def _cell(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)
