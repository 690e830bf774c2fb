import gc
import os
import shutil
import subprocess
import sys

import pytest
import torch

from tests.support.common import ROOT, assert_equal_states, small_trainer, state_of

pytestmark = pytest.mark.gpu


def allocated():
    gc.collect()
    torch.cuda.synchronize()
    return torch.cuda.memory_allocated()


def test_memory_is_flat_over_100_000_steps():
    trainer = small_trainer().fit(1000)  # Its first look for a collapse samples, for which cuBLAS keeps a workspace.
    before = allocated()
    trainer.fit(100_000)
    assert allocated() == before


def test_engines_can_be_built_and_dropped():
    def build_and_drop(count):
        for seed in range(count):
            small_trainer(seed=seed).fit(2)
        return allocated()

    survivor = small_trainer().fit(2)
    before = build_and_drop(2)
    assert build_and_drop(48) <= before
    torch.cuda.empty_cache()
    assert_equal_states(state_of(survivor.fit(10)), state_of(small_trainer().fit(10)))


@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
def test_compute_sanitizer_finds_nothing():
    program = (
        "from tests.kernels.production import engine_on_kernels; from tests.support import backends, common\n"
        "with backends.uncaptured(): engine_on_kernels(common.small_spec(width=80), device='cuda').step()"
    )
    separate = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}  # the allocator's pool would hide an overrun
    command = ["compute-sanitizer", "--error-exitcode=1", "--report-api-errors=no", sys.executable, "-c", program]
    result = subprocess.run(command, cwd=ROOT, env=separate, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-3000:]
