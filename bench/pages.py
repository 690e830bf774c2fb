"""The tables of docs/performance.md, from the committed results. `make docs` writes them into the page."""

import json
from collections.abc import Callable

from . import tables
from .measurements import Row
from .provenance import ROOT
from .tables import Table

CPU, GPU = "cpu.json", "h200-2d7e47c.json"


def _table(draw: Callable[[Row], Table], file: str) -> Callable[[], Table]:
    return lambda: draw(json.loads((ROOT / "bench" / "results" / file).read_text("utf-8")))


def _machine(results: Row) -> Table:
    cpu, versions = results["cpu"], results["versions"]
    row = [results["date"], versions["fastgman"], versions["torch"], cpu["capability"], str(cpu["threads"])]
    return [["Measured on", "fastgman", "torch", "Instructions", "Threads"], row]


TABLES = {
    "gpu_steps": _table(tables.steps, GPU),
    "cpu_machine": _table(_machine, CPU),
    "cpu_steps": _table(tables.steps, CPU),
    "cpu_ladder": _table(tables.ladder, CPU),
    "cpu_costs": _table(tables.costs, CPU),
    "cpu_features": _table(tables.features, CPU),
    "cpu_workload_features": _table(tables.workload_features, CPU),
}
