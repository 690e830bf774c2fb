"""The benchmarks' options, and their table."""

import json
from itertools import groupby
from pathlib import Path

import pytest
import torch

from bench.provenance import provenance
from bench.stock import EAGER, flavours, rivals
from bench.workloads import WORKLOADS
from fastgman.devices import choose_device

OURS = "fastgman"
_ROWS = pytest.StashKey[list]()


def pytest_addoption(parser):
    parser.addoption("--workloads", default="mnist,mnist-plain", help=f"'all', or some of {','.join(WORKLOADS)}")
    parser.addoption("--rivals", default="best", help="'best', 'all', or the names of some stock flavours")
    parser.addoption("--results", type=Path, help="a JSON file, rewritten after each measurement")


def pytest_configure(config):
    config.stash[_ROWS] = []
    torch.backends.cudnn.benchmark = True  # for the rivals; fastgman sets its own modes


def pytest_generate_tests(metafunc):
    device, workloads, chosen = choose_device(None), *map(metafunc.config.getoption, ("workloads", "rivals"))
    named = {"best": [EAGER.name, *rivals(device)], "all": flavours(device)}.get(chosen) or chosen.split(",")
    metafunc.parametrize("workload", WORKLOADS if workloads == "all" else workloads.split(","))
    metafunc.parametrize("contender", [OURS, *named])


@pytest.fixture
def record(request):
    """Keeps a row for the table and the results file."""

    def keep(row):
        rows = request.config.stash[_ROWS]
        rows.append(row)
        if path := request.config.getoption("results"):
            path.write_text(json.dumps(provenance() | {"steps": rows}, indent=1) + "\n")

    return keep


def pytest_terminal_summary(terminalreporter, config):
    terminalreporter.section("median step, and how many times as fast fastgman is")
    for workload, rows in groupby(config.stash[_ROWS], lambda row: row["workload"]):
        times = {row["contender"]: row["median_ms"] for row in rows}
        if (ours := times.pop(OURS, None)) is None or not times:
            continue
        best = min(times, key=times.get)
        line = f"{workload:14} {ours:9.3f} ms   best stock {times[best]:9.3f} ms {times[best] / ours:5.2f}× ({best})"
        if eager := times.get(EAGER.name):
            line += f"   eager {eager:.3f} ms {eager / ours:.2f}×"
        terminalreporter.line(line)
