"""The benchmarks' options, and their table."""

import json
from collections import defaultdict
from pathlib import Path
from statistics import quantiles

import pytest
import torch

from bench.contenders import OURS, OWN_GENERATOR
from bench.flavours import EAGER, flavours, rivals
from bench.provenance import provenance
from bench.workloads import WORKLOADS
from fastgman.devices import choose_device

TURNS = 3  # contenders take turns, so that a machine whose speed drifts favours none of them
_TIMES = pytest.StashKey[dict]()


def pytest_addoption(parser):
    parser.addoption("--workloads", default="mnist,mnist-plain", help=f"'all', or some of {','.join(WORKLOADS)}")
    parser.addoption("--rivals", default="best", help=f"'all', or some of 'best', '{OWN_GENERATOR}' and the flavours")
    parser.addoption("--results", type=Path, help="a JSON file, rewritten after each measurement")


def pytest_configure(config):
    config.stash[_TIMES] = defaultdict(list)
    # For the rivals; fastgman sets its own modes.
    torch.backends.cudnn.benchmark = True
    torch._dynamo.config.recompile_limit = 256


def pytest_generate_tests(metafunc):
    device, workloads, chosen = choose_device(None), *map(metafunc.config.getoption, ("workloads", "rivals"))
    groups = {"best": [EAGER.name, *rivals(device)], "all": flavours(device)}
    metafunc.parametrize("workload", WORKLOADS if workloads == "all" else workloads.split(","))
    metafunc.parametrize("turn", range(TURNS))
    metafunc.parametrize(
        "contender", [OURS, *(name for word in chosen.split(",") for name in groups.get(word, [word]))]
    )


def _rows(config):
    return [
        {"workload": workload, "contender": contender}
        | {name: round(ms, 4) for name, ms in zip(("q1_ms", "median_ms", "q3_ms"), quantiles(times), strict=True)}
        for (workload, contender), times in config.stash[_TIMES].items()
    ]


@pytest.fixture
def record(request, workload, contender):
    """Keeps step times, in milliseconds, for the table and the results file."""

    def keep(times):
        request.config.stash[_TIMES][workload, contender] += times
        if path := request.config.getoption("results"):
            path.write_text(json.dumps(provenance() | {"steps": _rows(request.config)}, indent=1) + "\n")

    return keep


def pytest_terminal_summary(terminalreporter, config):
    terminalreporter.section("median step in ms (quartiles), and its ratio to fastgman's")
    rows = _rows(config)
    for ours in (row for row in rows if row["contender"] == OURS):
        for row in sorted(
            (row for row in rows if row["workload"] == ours["workload"]), key=lambda row: row["median_ms"]
        ):
            spread, ratio = f"({row['q1_ms']:.3f} to {row['q3_ms']:.3f})", row["median_ms"] / ours["median_ms"]
            terminalreporter.line(
                f"{row['workload']:14}{row['contender']:28}{row['median_ms']:10.3f} {spread:24}{ratio:6.2f}×"
            )
