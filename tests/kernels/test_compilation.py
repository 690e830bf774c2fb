import os
import subprocess
import sys

import pytest

from fastgman.engine.plan import KERNELS
from tests.support.common import ROOT


def compile_for(launcher, *capabilities):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.support.compiling", launcher, *capabilities]
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


def test_every_kernel_compiles_for_ampere_and_hopper_within_registers_and_shared_memory():
    result = compile_for("tests.kernels.production:launch_all", "80", "90")
    assert result.returncode == 0, result.stderr
    for card in ("sm_80", "sm_90"):
        for name in KERNELS:
            assert f"{card} fastgman.kernels.{name}." in result.stdout
        for name in ("log_loss", "soft_mean"):
            assert f"{card} fastgman.kernels.{name}._backward_kernel" in result.stdout


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("does_not_compile", "Loop-carried variable"),
        ("spills", "spills registers"),
        ("overflows_shared_memory", "needs too much shared memory"),
    ],
)
def test_the_check_fails_on_a_planted_fault(fault, message):
    result = compile_for(f"tests.kernels.planted:{fault}", "90")
    assert result.returncode != 0
    assert message in result.stderr.splitlines()[-1]
