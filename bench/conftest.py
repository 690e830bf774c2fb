"""The benchmarks' options, and which contenders meet on which workloads."""

from pathlib import Path

import pytest
import torch

from bench.contenders import OURS, ladder
from bench.flavours import EAGER, flavours, rivals
from bench.report import Measurements
from bench.workloads import BY_COUNT, WORKLOADS
from fastgman.utils.devices import choose_device

TURNS = 3  # contenders take turns, so that a machine whose speed drifts favours none of them
_MEASUREMENTS = pytest.StashKey[Measurements]()


def pytest_addoption(parser):
    parser.addoption("--workloads", default="all,by-count", help=f"some of all, by-count, {', '.join(WORKLOADS)}")
    parser.addoption("--rivals", default="best,ladder", help="some of best, ladder, all and the flavours' names")
    parser.addoption("--results", type=Path, help="a JSON file, rewritten after each measurement")


def pytest_configure(config):
    config.stash[_MEASUREMENTS] = Measurements(config.getoption("results"))
    config.option.benchmark_quiet = True  # its tables would list every turn
    # For the rivals; fastgman sets its own modes.
    torch.backends.cudnn.benchmark = True
    torch._dynamo.config.recompile_limit = 256


def _expanded(option, groups):
    return [name for word in option.split(",") for name in groups.get(word, [word])]


def _contenders(workload, option):
    device = choose_device(None)
    # Compiling for each N would take longer than all the rest.
    best = [name for name in rivals(device) if workload in WORKLOADS or "compiled" not in name]
    steps = ladder(device) if workload in ("mnist", "many") else []
    return [OURS, *_expanded(option, {"best": [EAGER.name, *best], "all": flavours(device), "ladder": steps})]


def pytest_generate_tests(metafunc):
    workloads = _expanded(metafunc.config.getoption("workloads"), {"all": WORKLOADS, "by-count": BY_COUNT})
    if "turn" in metafunc.fixturenames:
        option = metafunc.config.getoption("rivals")
        turns = [(w, turn, name) for w in workloads for turn in range(TURNS) for name in _contenders(w, option)]
        metafunc.parametrize(("workload", "turn", "contender"), turns)
    elif "workload" in metafunc.fixturenames:
        metafunc.parametrize("workload", [name for name in workloads if name in WORKLOADS])


@pytest.fixture
def measurements(request):
    return request.config.stash[_MEASUREMENTS]


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter, config):
    config.stash[_MEASUREMENTS].plot()
    for title, table in config.stash[_MEASUREMENTS].tables():
        terminalreporter.section(title)
        terminalreporter.line(table)
