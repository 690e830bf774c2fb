"""The launches that users' runs make, for the compilation check."""

from dataclasses import replace

import torch

from bench.workloads import WORKLOADS, images_for
from fastgman.data.feeds import Resident
from fastgman.engine.dispatch.availability import load_kernel
from fastgman.engine.dispatch.plan import OPS
from fastgman.engine.step import Engine
from fastgman.method.aggregates import MEANS
from fastgman.method.objectives import OBJECTIVES
from fastgman.method.stats import Stats
from fastgman.models.state import initial_state
from fastgman.ops import Ops
from fastgman.ops.losses import GeneratorSide
from tests.support.common import small_spec

KERNELS = Ops(**{name: load_kernel(name) for name in OPS})


def engine_on_kernels(spec, dtype=torch.bfloat16, device="cpu"):
    feed = Resident(images_for(spec, 1).to(device), spec.config, KERNELS)
    return Engine(spec, feed, initial_state(spec), dtype, KERNELS)


def launch_mnist():
    engine_on_kernels(WORKLOADS["mnist"]).step()
    gradients = torch.zeros(5, 1, 32, 32, 20, 1, dtype=torch.bfloat16)
    KERNELS.penalty(WORKLOADS["default"].penalty, gradients, gradients, torch.zeros(5))
    _launch_public_ops(1)


def launch_all():
    for workload in WORKLOADS.values():
        engine_on_kernels(replace(workload, config=replace(workload.config, critic_steps=1))).step()
    # Triton compiles a size of 1 as a constant, so a lone discriminator on one image is a case of its own.
    engine_on_kernels(small_spec(discriminators=1, batch_size=1, width=64), torch.float32).step()

    aggregates = ("geometric", "hypervolume", "max", "arithmetic", "harmonic", *["arithmetic"] * 4)
    for objective, aggregate, count in zip(OBJECTIVES, aggregates, (1, 1024, 64, *[5] * 6), strict=True):
        spec = small_spec(objective=objective, aggregate=aggregate, discriminators=count, lam=1)
        logits, number = torch.zeros(count, 100), torch.zeros(())
        side = GeneratorSide(number, logits, logits, number, Stats.unpacked(torch.zeros(Stats.row_length(count))))
        KERNELS.loss(spec.new_game(number), logits, logits, torch.zeros(count, 2, 100), side)

    _launch_public_ops(6)


def _launch_public_ops(cases):
    lam, log_loss, soft_mean = torch.ones((), requires_grad=True), load_kernel("log_loss"), load_kernel("soft_mean")
    counts, dtypes = (64, 5, 1, 4096, 4096, 4096), (torch.bfloat16, torch.float32) * 3
    for kind, count, dtype in list(zip(MEANS * 2, counts, dtypes, strict=True))[:cases]:
        logits = torch.zeros(count, 16, dtype=dtype, requires_grad=True)
        soft_mean(log_loss(logits, True, 0.01).to(dtype), lam, kind).backward()
