"""The launches that users' runs make, for the compilation check."""

from dataclasses import replace

import torch

from bench.workloads import WORKLOADS, images_for
from fastgman.config import MEANS
from fastgman.engine.plan import KERNELS, load_kernel
from fastgman.engine.step import Engine
from fastgman.feeds import Resident
from fastgman.ops import Ops
from fastgman.state import initial_state
from tests.support.common import small_architecture


def launch_all():
    kernels = {name: load_kernel(name) for name in KERNELS}

    def indices(*args):  # nothing runs, so a kernel's indices would be garbage
        return kernels["shuffled_indices"](*args).zero_()

    ops = replace(Ops(), **(kernels | {"shuffled_indices": indices}))
    # Triton compiles a size of 1 as a constant, so a lone discriminator on one image is a case of its own.
    lone = small_architecture(discriminators=1, batch_size=1, epsilon=0, objective="nonsaturating")
    for architecture, dtype in ((WORKLOADS["mnist"], torch.bfloat16), (lone, torch.float32)):
        feed = Resident(images_for(architecture, 1), architecture.config, ops)
        Engine(architecture, feed, initial_state(architecture), dtype, ops).step()

    lam = torch.ones((), requires_grad=True)
    for kind, count, dtype in zip(
        MEANS * 2, (64, 5, 1, 4096, 4096, 4096), (torch.bfloat16, torch.float32) * 3, strict=True
    ):
        logits = torch.zeros(count, 16, dtype=dtype, requires_grad=True)
        ops.soft_mean(ops.log_loss(logits, True, 0.01).to(dtype), lam, kind).backward()
