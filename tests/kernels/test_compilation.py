import ast
import os
import subprocess
import sys
from dataclasses import replace

import pytest
import triton

from bench.workloads import WORKLOADS
from fastgman.engine.dispatch.plan import OPS
from tests.kernels.production import engine_on_kernels
from tests.support.common import ROOT
from tests.support.launches import intercepting_launches
from tests.support.replay import Recording


def compiling(gpus, *launchers):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["TRITON_DISABLE_LINE_INFO"] = "1"  # Line numbers take time to compile, and nothing here reads them.
    command = [sys.executable, "-m", "tests.support.compiling", gpus, *launchers]
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize(("gpus", "capability"), [("consumer,A100", 80), ("H100", 90)])
def test_the_kernels_compile_within_registers_and_shared_memory(gpus, capability):
    """Every configuration on the oldest Triton, whose limits are the tightest, and one of each op on any other."""
    launcher = "launch_all" if triton.__version__.startswith("3.6") else "launch_each_op"
    result = compiling(gpus, f"tests.kernels.production:{launcher}")
    assert result.returncode == 0, result.stdout[-1000:] + result.stderr
    for name in OPS:
        assert f"sm_{capability} fastgman.kernels.{name}." in result.stdout
    for name in ("log_loss", "soft_mean"):
        assert f"{name}_bwd_kernel" in result.stdout
    for name in ("conv_fwd", "conv_transpose", "conv_wgrad", "transpose_norm", "conv_norm_bwd"):
        assert f".{name}_kernel wide" in result.stdout


def test_every_kernel_has_a_name_of_its_own_and_starts_by_waiting():
    """A profile shows only the name. A kernel that did not wait could read what the one before has yet to write."""
    nodes = [node for path in (ROOT / "kernels").glob("*.py") for node in ast.parse(path.read_text()).body]
    functions = [node for node in nodes if isinstance(node, ast.FunctionDef)]
    kernels = [each for each in functions if each.name.endswith("_kernel") and each.name != "wait_for_previous_kernel"]
    names = [kernel.name for kernel in kernels]
    assert len(names) == len(set(names))
    assert set(kernels_of_a_step(1)) <= set(names)
    for kernel in kernels:
        first = kernel.body[bool(ast.get_docstring(kernel))]
        assert ast.unparse(first) == "wait_for_previous_kernel()", kernel.name


def kernels_of_a_step(count):
    workload, recording, kernels = WORKLOADS["mnist"], Recording(), []
    config = replace(workload.config, discriminators=count, batch_size=2, width=32)
    engine = engine_on_kernels(replace(workload, config=config))
    with intercepting_launches(lambda launch, kernel, *_: kernels.append(kernel.__name__)):
        engine.step()  # A warm-up makes the buffers.
        kernels.clear()
        with recording:
            engine.step()
    assert [str(function) for function, *_ in recording.calls if "empty" not in str(function)] == []
    return kernels


def test_a_step_is_kernels_alone_and_their_number_does_not_depend_on_the_discriminators():
    """A weight gradient needs a second launch only while its tiles are too few to fill the GPU."""
    one, few, many = map(kernels_of_a_step, (1, 5, 64))
    for kernels in (one, few, many):
        assert kernels.count("sum_partials_kernel") <= kernels.count("conv_wgrad_kernel") + 1
        kernels[:] = [name for name in kernels if name != "sum_partials_kernel"]
    assert one == few == many
    assert "conv_fwd_kernel" in one


def test_the_check_fails_on_each_planted_fault():
    messages = {
        "does_not_compile": "Loop-carried variable",
        "spills": "spills registers",
        "overflows_shared_memory": "needs too much shared memory",
        "overflows_the_grid": "too large a grid",
        "does_not_wait": "does not wait",
        "loads_narrowly": "lacks 16-byte loads",
        "has_too_few_rows": "lacks wgmma",
    }
    result = compiling("H100", *(f"tests.kernels.planted:{fault}" for fault in messages))
    failures = [line for line in result.stdout.splitlines() if line.startswith("FAILED")]
    assert result.returncode == 1
    assert len(failures) == len(messages), result.stdout + result.stderr
    for failure, message in zip(failures, messages.values(), strict=True):
        assert message in failure
