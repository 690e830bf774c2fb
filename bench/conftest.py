"""The benchmarks' options, and which contenders meet on which workloads."""

import os
from contextlib import suppress
from pathlib import Path

import pytest
import torch

from bench.contenders import OURS, ladder
from bench.flavours import EAGER, flavours, rivals
from bench.measurements import Measurements
from bench.tables import plot_by_count, terminal_tables
from bench.workers import Worker, most_workers
from bench.workloads import BY_COUNT, EVERY_WORKLOAD, OWN, WORKLOADS
from fastgman.utils.cache import cache_folder
from fastgman.utils.devices import choose_device

DEVICE = choose_device(None)
_MEASUREMENTS = pytest.StashKey[Measurements]()
_LADDER_WORKLOADS = ("mnist", "many")
_WORKLOAD_GROUPS = {
    "all": [*(name for name in WORKLOADS if name != "huge" or DEVICE.type == "cuda"), OWN],
    "by-count": list(BY_COUNT),
}


def pytest_addoption(parser):
    names = ", ".join([*_WORKLOAD_GROUPS, *WORKLOADS, OWN])
    parser.addoption("--workloads", default="all,by-count", help=f"some of {names}; on a CPU, all leaves out huge")
    rivals_help = "some of best, best-compiled, best-uncompiled, ladder, all, none and the flavours' names"
    parser.addoption("--rivals", default="best,ladder", help=rivals_help)
    parser.addoption("--details", action="store_true", help="also measure fastgman's energy, and profile its step")
    parser.addoption("--results", type=Path, help="a JSON file; what the same code has measured there is kept")


def pytest_configure(config):
    config.stash[_MEASUREMENTS] = Measurements(config.getoption("results"), config.getoption("details"))
    torch.backends.cudnn.benchmark = True  # for what the features stand beside; fastgman sets its own modes
    # The usual place of torch.compile's cache is a temporary folder, which the next run may not find.
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(cache_folder() / "bench-inductor"))


def _expanded(option, groups):
    return list(dict.fromkeys(name for word in option.split(",") for name in groups.get(word, [word])))


def _workloads(config):
    chosen = _expanded(config.getoption("workloads"), _WORKLOAD_GROUPS)
    if unknown := [name for name in chosen if name not in EVERY_WORKLOAD]:
        raise pytest.UsageError(f"there is no workload {unknown[0]}")
    return chosen


def _contenders(workload, config):
    best = rivals(workload, DEVICE)
    groups = {
        "best": [flavour.name for flavour in best],
        "best-compiled": [flavour.name for flavour in best if flavour.compiled],
        "best-uncompiled": [flavour.name for flavour in best if not flavour.compiled],
        "ladder": [EAGER.name, *ladder(DEVICE)] if workload in _LADDER_WORKLOADS else [],
        "all": flavours(DEVICE),
        "none": [],
    }
    return [OURS, *_expanded(config.getoption("rivals"), groups)]


def pytest_generate_tests(metafunc):
    if "workload" in metafunc.fixturenames:
        metafunc.parametrize("workload", _workloads(metafunc.config))


@pytest.fixture
def measurements(request):
    return request.config.stash[_MEASUREMENTS]


@pytest.fixture(scope="session")
def started_workers():
    """By workload: those that are built and wait for their turn."""
    started = {}
    yield started
    for waiting in started.values():
        for worker in waiting:
            worker.close()


@pytest.fixture
def workers(request, workload, started_workers):
    """This workload's contenders, on an idle machine. As many later ones as fit are built side by side with them."""
    if workload not in started_workers:
        chosen, room = _workloads(request.config), most_workers(DEVICE)
        for coming in chosen[chosen.index(workload) :]:
            names = _contenders(coming, request.config)
            room -= len(names)
            if room < 0 and coming != workload:
                break
            started_workers[coming] = [Worker(coming, name, DEVICE) for name in names]
        for worker in (worker for waiting in started_workers.values() for worker in waiting):
            with suppress(Exception):  # Its own workload's test reports it.
                worker.wait_until_built()
    yield started_workers[workload]
    for worker in started_workers.pop(workload):
        worker.close()


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter, config):
    measurements = config.stash[_MEASUREMENTS]
    if measurements.path:
        plot_by_count(measurements.results, measurements.path)
    for title, table in terminal_tables(measurements.results):
        terminalreporter.section(title)
        terminalreporter.line(table)
