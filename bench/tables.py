"""Results as tables of text, for the terminal and for the docs, and as a plot."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from fastgman.runs.charts import Line, chart
from fastgman.utils.tables import aligned

from .contenders import LADDER, OURS
from .flavours import EAGER
from .measurements import Row
from .workloads import BY_COUNT, EVERY_WORKLOAD

Table = list[list[str]]  # its first row is the heading
_LONGEST_KERNELS = 12


def terminal_tables(results: Row) -> Iterator[tuple[str, str]]:
    tables = {f"the longest kernels of {name}": kernels(rows) for name, rows in results["profiles"].items()}
    tables["features"] = features(results)
    tables["features on the workloads"] = workload_features(results)
    tables["floors, memory and start-up"] = costs(results)
    tables["every contender"] = contenders(results)
    tables["one step"] = steps(results)
    return ((title, aligned(table)) for title, table in tables.items() if len(table) > 1)


def steps(results: Row) -> Table:
    table = [["Workload", "fastgman, ms", "Strongest rival", "Rival, ms", "Ratio"]]
    for workload, times in _medians(results).items():
        if OURS in times and workload not in BY_COUNT:
            best = _strongest(times)
            ratio = f"{times[best] / times[OURS]:.1f}×" if best else "-"
            table.append([f"`{workload}`", _cell(times[OURS]), best or "-", _cell(times.get(best)), ratio])
    return table


def contenders(results: Row) -> Table:
    columns = ("median_ms", "q1_ms", "q3_ms", "images_per_second", "joules_per_1000_images")
    places = list(EVERY_WORKLOAD)
    timed = [row for row in results["steps"] if "median_ms" in row]
    timed.sort(key=lambda row: (places.index(row["workload"]), row["median_ms"]))
    rows = [[row["workload"], row["contender"], *(_cell(row.get(name)) for name in columns)] for row in timed]
    return [["workload", "contender", *(name.replace("_", " ") for name in columns)], *rows]


def ladder(results: Row) -> Table:
    """Milliseconds for a step, as the design's layers are added."""
    measured = {name: times for name, times in _medians(results).items() if LADDER[0] in times}
    rungs = [name for name in (EAGER.name, *LADDER, OURS) if all(name in times for times in measured.values())]
    rows = [[f"`{workload}`", *(_cell(times[name]) for name in rungs)] for workload, times in measured.items()]
    return [["Workload", *rungs], *rows]


def costs(results: Row) -> Table:
    rows = {(row["workload"], row["contender"]): row for row in results["steps"]}
    table = [["Workload", "GFLOP", "Floor from those, ms", "Floor from bytes, ms", "Peak MiB", "Eager's peak MiB"]]
    table[0] += ["Start to first step, s"]
    for workload, floor in results["floors"].items():
        ours, eager = (rows.get((workload, name), {}) for name in (OURS, EAGER.name))
        figures = [floor["operations"] / 1e9, floor["operations_ms"], floor["bytes_ms"]]
        figures += [ours.get("peak_mib"), eager.get("peak_mib"), ours.get("start_seconds")]
        table.append([f"`{workload}`", *map(_cell, figures)])
    return table


def features(results: Row) -> Table:
    """Milliseconds, and in brackets the time over that of what the feature stands beside."""
    by_feature: dict[str, dict[str, Row]] = defaultdict(dict)
    for row in results["features"]:
        if row["size"] in ("small", "large"):
            by_feature[row["feature"]][row["size"]] = row
    table = [["Feature", "Small", "Large", "Beside"]]
    for feature, sizes in by_feature.items():
        beside = next(iter(sizes.values()))["beside"]
        table.append([feature, _time_and_ratio(sizes.get("small")), _time_and_ratio(sizes.get("large")), beside or ""])
    return table


def workload_features(results: Row) -> Table:
    rows = [row for row in results["features"] if row["size"] not in ("small", "large")]
    cells = [[row["feature"], f"`{row['size']}`", _time_and_ratio(row), row["beside"] or ""] for row in rows]
    return [["Feature", "Workload", "ms", "Beside"], *cells]


def kernels(rows: list[Row]) -> Table:
    table = [["kernel", "launches", "µs"]]
    table += [[row["kernel"], f"{row['launches']:g}", _cell(row["us"])] for row in rows[:_LONGEST_KERNELS]]
    return [*table, ["all", f"{sum(row['launches'] for row in rows):g}", _cell(sum(row["us"] for row in rows))]]


def plot_by_count(results: Row, path: Path) -> None:
    """Step time against N, beside the results file."""
    medians = {name: times for name, times in _medians(results).items() if name in BY_COUNT and OURS in times}
    if len(medians) < 2:
        return
    counts = np.array([BY_COUNT[name].config.discriminators for name in medians])
    curves = {
        OURS: [times[OURS] for times in medians.values()],
        "the strongest rival": [times.get(_strongest(times), np.nan) for times in medians.values()],
    }
    lines = {name: Line(counts, np.array(ms)) for name, ms in curves.items()}
    png = chart(lines, list(lines), "discriminators, with 16 images each", "ms for a step")
    path.with_name(f"{path.stem}-by-count.png").write_bytes(png)


def _medians(results: Row) -> dict[str, dict[str, float]]:
    """By workload, in the workloads' own order, and then by contender."""
    medians: dict[str, dict[str, float]] = {name: {} for name in EVERY_WORKLOAD}
    for row in results["steps"]:
        if "median_ms" in row:
            medians[row["workload"]][row["contender"]] = row["median_ms"]
    return medians


def _strongest(times: dict[str, float]) -> str:
    return min((name for name in times if name != OURS and name not in LADDER), key=times.__getitem__, default="")


def _time_and_ratio(row: Row | None) -> str:
    if row is None:
        return "-"
    return f"{_cell(row['ms'])} ({row['ratio']:.2f})" if row["ratio"] else _cell(row["ms"])


def _cell(value: float | None) -> str:
    """Three significant digits, or all those before the point."""
    if value is None:
        return "-"
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
