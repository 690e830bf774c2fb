"""One run on several processes: two Gloo ranks on the loopback interface."""

import os
import signal
import socket
import subprocess
import sys
import time

import numpy as np
import pytest

from fastgman import load
from fastgman.cli import main
from tests.support.common import ROOT, noise_images, small_trainer

ENVIRONMENT = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def torchrun(*arguments):
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command = [sys.executable, *launcher, f"--master-port={free_port()}", "-m", "--", *map(str, arguments)]
    result = subprocess.run(command, cwd=ROOT, env=ENVIRONMENT, capture_output=True, text=True, timeout=240)
    assert result.returncode == 0, result.stderr
    return result


@pytest.fixture
def train(tmp_path):
    np.save(tmp_path / "images.npy", noise_images())
    settings = ["--width", "16", "--batch-size", "2", "--device", "cpu"]
    return ["train", str(tmp_path / "images.npy"), "--out", str(tmp_path / "run"), *settings]


@pytest.mark.parametrize(
    "scenarios",
    [
        "equals_the_reference draws_apart starts_own_modules_alike resumes_a_conditional_run",
        "saves_and_resumes refuses_together stops_at_one_step obeys_a_callback_on_one_rank shares_a_sweep",
    ],
)
def test_two_ranks(scenarios, tmp_path):
    torchrun("tests.support.two_ranks", tmp_path, *scenarios.split())


def test_a_run_moves_between_one_rank_and_two(train, tmp_path):
    assert main([*train, "--steps", "2"]) == 0
    result = torchrun("fastgman", "resume", tmp_path / "run", "--steps", "5")
    assert result.stdout.count("is at step 5") == result.stderr.count("resuming") == 1
    assert main([*train, "--steps", "7"]) == 0
    assert load(tmp_path / "run").steps == len((tmp_path / "run/metrics.jsonl").read_text().splitlines()) == 7


@pytest.mark.parametrize("victim", [0, 1])
def test_when_a_rank_dies_the_other_says_so_and_the_checkpoint_is_whole(victim, train, tmp_path):
    """They start without torchrun, as if on two machines, so that no agent ends the survivor."""
    group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": "2"}
    command = [sys.executable, "-m", "fastgman", *train, "--steps", "1000000", "--keep-every", "3", "--no-progress"]
    ranks = [
        subprocess.Popen(command, cwd=ROOT, env=ENVIRONMENT | group | {"RANK": rank}, stderr=subprocess.PIPE, text=True)
        for rank in "01"
    ]
    try:
        while not (tmp_path / "run/checkpoints/step-0000006.safetensors").exists():
            assert all(rank.poll() is None for rank in ranks)
            time.sleep(0.05)
        ranks[victim].send_signal(signal.SIGKILL)
        message = ranks[1 - victim].communicate(timeout=60)[1]
    finally:
        for rank in ranks:
            rank.kill()
            rank.communicate()
    assert ranks[1 - victim].returncode == 1
    assert "fastgman: the ranks cannot exchange data, most likely because one has stopped" in message
    assert "Traceback" not in message
    steps = load(tmp_path / "run").steps
    assert steps >= 3
    assert main([*train, "--steps", str(steps + 1)]) == 0


def test_a_script_under_torchrun_without_a_group_is_told(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.warns(UserWarning, match="init_process_group.*data_parallel=False"):
        small_trainer()
