"""The benchmarks' rivals do the same update as the reference, and the GPU check keeps its promises."""

import json
import os
import subprocess
import sys
from importlib import metadata

import pytest
import torch

from bench import gpu_check
from bench.flavours import flavours
from bench.parity import check_stock
from bench.provenance import code_hash
from bench.stock import rival
from bench.workloads import images_for
from fastgman.config.presets import PRESETS
from tests.support.common import ROOT, small_spec

CPU = torch.device("cpu")
WORKLOAD = small_spec(discriminators=5, diverse=True, width=32, penalty=None)


@pytest.mark.parametrize("name", [name for name, flavour in flavours(CPU).items() if not flavour.compiled])
@pytest.mark.parametrize(
    "workload",
    [WORKLOAD, small_spec(penalty="r1", penalty_weight=9), small_spec(**PRESETS["wgan-gp"])],
    ids=["gman", "r1", "wgan-gp"],
)
def test_a_rival_computes_the_references_gradients(name, workload):
    stock = rival(workload, images_for(workload), flavours(CPU)[name], CPU)
    check_stock(stock, workload)
    before = [weight.clone() for weight in stock.bank.parameters()]
    stock.step()
    assert not any(
        torch.equal(*pair) for pair in zip(before, stock.bank.parameters(), strict=True) if pair[0].dim() == 4
    )


def test_a_rival_that_does_something_else_is_refused():
    other = small_spec(discriminators=5, diverse=True, width=32, penalty=None, epsilon=0.05)
    with pytest.raises(AssertionError, match="away from the reference"):
        check_stock(rival(other, images_for(other), flavours(CPU)["eager"], CPU), WORKLOAD)


def test_without_a_gpu_the_check_says_so_and_fails(tmp_path):
    command = [sys.executable, "-m", "bench.gpu_check", "--out", tmp_path]
    result = subprocess.run(command, cwd=ROOT, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, capture_output=True)
    assert result.returncode == 1
    assert b"needs a CUDA GPU" in result.stderr
    assert not list(tmp_path.iterdir())


def test_every_stage_names_tests_that_exist():
    for arguments in gpu_check.stages().values():
        assert all((ROOT / argument).exists() for argument in arguments if argument.endswith(".py"))


def test_stages_carry_on_past_failures_and_are_written_as_they_go(tmp_path):
    results, file = tmp_path / "results.json", tmp_path / "test_stages.py"
    file.write_text(
        "def test_fails(): assert 1 == 2\n"
        "def test_hangs(): __import__('time').sleep(99)\n"
        f"def test_sees_earlier_results(): assert 'failed' in open({str(results)!r}).read()\n"
    )
    assert not gpu_check.run_stages(
        {"a": [f"{file}::test_fails"], "b": [f"{file}::test_sees_earlier_results"]}, results
    )
    assert not gpu_check.run_stages({"c": [f"{file}::test_hangs"]}, results, seconds=1)
    report = json.loads(results.read_text())
    assert [stage["status"] for stage in report["stages"].values()] == ["failed", "passed", "timed out"]
    assert "assert 1 == 2" in report["stages"]["a"]["output"]
    assert (report["code_hash"], report["versions"]["torch"]) == (code_hash(), metadata.version("torch"))
