"""What is measured on a few workloads: start-up, peak memory, the floor, and each op beside its twin."""

import json
import os
import subprocess
import sys
import time

import pytest

from bench.contenders import OURS
from bench.flavours import EAGER
from bench.floor import floor_of
from bench.provenance import ROOT
from bench.workloads import WORKLOADS
from fastgman.cli.doctor import examine
from fastgman.utils.devices import choose_device

DEVICE = choose_device(None)


def in_a_fresh_process(workload, contender, environment):
    started, command = time.time(), [sys.executable, "-m", "bench.fresh", workload, contender]
    measured = json.loads(subprocess.check_output(command, cwd=ROOT, env=os.environ | environment))
    return round(measured["first_step_at"] - started, 2), round(measured["peak_bytes"] / 2**20)


@pytest.mark.parametrize("name", ["default", "mnist", "cifar"])
def test_costs(name, measurements, tmp_path):
    plans = {"FASTGMAN_CACHE": str(tmp_path)}
    if DEVICE.type == "cuda":
        in_a_fresh_process(name, OURS, plans)  # The start that counts finds its kernels and its plan on the disk.
    for contender in (OURS, EAGER.name):
        seconds, peak = in_a_fresh_process(name, contender, plans)
        measurements.add_notes(name, contender, start_seconds=seconds, peak_mib=peak)
    measurements.add("floors", name, floor_of(WORKLOADS[name], DEVICE))


def test_each_op_beside_its_twin(measurements):
    measurements.add("ops", "mnist", examine(WORKLOADS["mnist"], DEVICE)["ops"])
