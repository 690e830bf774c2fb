"""What is measured once for a workload: start-up, peak memory, the floor, and each op beside its twin."""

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


@pytest.mark.parametrize("contender", [OURS, EAGER.name])
def test_start_and_memory(workload, contender, measurements, tmp_path):
    caches = {"FASTGMAN_CACHE": str(tmp_path / "plans"), "TRITON_CACHE_DIR": str(tmp_path / "kernels")}
    if DEVICE.type == "cuda" and contender == OURS:
        seconds, peak = in_a_fresh_process(workload, contender, caches)
        measurements.add_step(workload, contender, first_start_seconds=seconds, first_peak_mib=peak)
    seconds, peak = in_a_fresh_process(workload, contender, caches)
    measurements.add_step(workload, contender, start_seconds=seconds, peak_mib=peak)


def test_floor_and_ops(workload, measurements):
    measurements.add_workload(workload, floor_of(WORKLOADS[workload], DEVICE), examine(WORKLOADS[workload], DEVICE))
