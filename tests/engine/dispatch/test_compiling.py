"""Compiling side by side, for a GPU that is not here. The checks run in a process without Triton's interpreter."""

import io
import os
import subprocess
import sys
import threading
import warnings
from contextlib import redirect_stderr
from functools import partial
from unittest import mock

import torch

from tests.support.common import ROOT, needs_triton


@needs_triton
def test_a_rehearsal_compiles_new_kernels_on_threads_and_launches_none(tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment |= {"TRITON_CACHE_DIR": str(tmp_path / "kernels"), "FASTGMAN_CACHE": str(tmp_path)}
    command = [sys.executable, "-m", "tests.engine.dispatch.test_compiling"]
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def main():
    import triton

    from fastgman.engine.dispatch import compiling
    from fastgman.engine.dispatch.availability import kernel_module, load_kernel
    from fastgman.engine.dispatch.plan import Plan
    from fastgman.ops import Ops
    from tests.support.compiling import GPUS, AbsentGpu

    gpu, threads, together = GPUS["H100"], [], threading.Barrier(2, timeout=60)
    AbsentGpu.launcher_cls = mock.Mock(side_effect=lambda *_: together.wait())  # so both must compile at once
    triton.runtime.driver.set_active(gpu)

    def listen(**_):
        threads.append(threading.current_thread())
        warnings.simplefilter("ignore", EncodingWarning)  # as threads that interleave `catch_warnings` may leave it

    triton.knobs.compilation.listener = listen
    update = torch.zeros((), dtype=torch.int64)

    def rehearse(progress, *sizes):
        plan, drawn = Plan(torch.device("cpu"), progress=progress), []
        plan.compiles = True
        with redirect_stderr(io.StringIO()) as shown, mock.patch.object(compiling, "_QUIET_SECONDS", 0):
            compiling.Rehearsal(plan).run(lambda: drawn.extend(plan.ops.uniform(2**40, update, (n,)) for n in sizes))
        assert all(map(torch.equal, drawn, (Ops().uniform(2**40, update, (n,)) for n in sizes)))
        return shown.getvalue()

    assert "compiling kernels" in rehearse(True, 3, 3, 64)
    assert len(threads) == len(set(threads) - {threading.main_thread()}) == gpu.launcher_cls.call_count == 2
    assert not together.broken
    assert not any(EncodingWarning in each for each in warnings.filters)

    # Triton now holds both kernels, and launches are real again.
    compile_only = kernel_module("launching").compile_only
    assert not compile_only.get()
    with mock.patch.object(triton.runtime.JITFunction, "_do_compile", side_effect=AssertionError("compiles again")):
        token = compile_only.set(True)
        list(map(partial(load_kernel("uniform"), 2**40, update), [(3,), (64,)]))
        compile_only.reset(token)
    assert rehearse(False, 3) == ""


if __name__ == "__main__":
    main()
