"""The launches that users' runs make, for the compilation check."""

from dataclasses import replace

import torch

from bench.fit_tiles import calls_of_a_step
from bench.workloads import WORKLOADS, images_for
from fastgman import Config, register_aggregate
from fastgman.config.schedules import SCHEDULED
from fastgman.config.settings import AUGMENTATIONS
from fastgman.data.feeds import Resident
from fastgman.engine.dispatch.availability import kernel_module, load_kernel
from fastgman.engine.dispatch.plan import OPS
from fastgman.engine.sampler import Sampler
from fastgman.engine.step import Engine
from fastgman.method.aggregates import MEANS
from fastgman.method.objectives import OBJECTIVES
from fastgman.method.stats import Stats
from fastgman.models.networks import Networks
from fastgman.models.state import initial_state, tensors_of
from fastgman.ops import Ops
from fastgman.ops.batch_norm import Norm
from fastgman.ops.losses import GeneratorSide
from tests.support.backends import feed_of
from tests.support.common import small_spec, spec_for

KERNELS = Ops(**{name: load_kernel(name) for name in OPS})


def engine_on_kernels(spec, dtype=torch.bfloat16, device="cpu"):
    feed = Resident(images_for(spec, 1).to(device), spec.config, KERNELS)
    return Engine(spec, feed, initial_state(spec), dtype, KERNELS)


def launch_each_op():
    engine_on_kernels(WORKLOADS["mnist"], device="meta").step()
    launch_options()
    _launch_public_ops(1)


def launch_all():
    for workload in WORKLOADS.values():
        spec = replace(workload, config=replace(workload.config, critic_steps=1))
        engine_on_kernels(spec, device="meta").step()
    # Triton compiles a size of 1 as a constant, so a lone discriminator on one image is a case of its own.
    engine_on_kernels(small_spec(discriminators=1, batch_size=1, width=64), torch.float32).step()

    register_aggregate("own", lambda losses, lam: losses.mean())
    aggregates = ("geometric", "hypervolume", "max", "arithmetic", "harmonic", "own", *["arithmetic"] * 4)
    for objective, aggregate, count in zip(OBJECTIVES.built_in, aggregates, (1, 1024, 64, *[5] * 7), strict=True):
        spec = small_spec(objective=objective, aggregate=aggregate, discriminators=count, lam=1)
        logits, number = torch.zeros(count, 100), torch.zeros(())
        side = GeneratorSide(number, logits, logits, number, Stats.unpacked(torch.zeros(Stats.row_length(count))))
        KERNELS.loss(spec.new_game(number), logits, logits, torch.zeros(count, 2, 100), side)

    launch_options()
    launch_other_forms()
    launch_first_maps()
    launch_sampler()
    _launch_public_ops(6)


def launch_other_forms():
    """Of the scaled weight gradients and the image's layers, which the plan times against the rule's choice."""
    for workload in ("mnist", "large"):
        for name, args in calls_of_a_step(WORKLOADS[workload]).values():
            for tile in kernel_module(name).variants(*args):
                if tile.strip or (workload == "mnist" and (tile.prescales or tile.scales_patches)):
                    load_kernel(name)(*args, tile=tile)


def launch_first_maps():
    """The largest, whose grid is long, and one with the labels of 1,000 classes."""
    for side, length, dtype in ((63, 100, torch.float32), (5, 1100, torch.bfloat16)):
        with torch.device("meta"):
            x, weight = torch.empty(1, 2, side, side, 16, 1024, dtype=dtype), torch.empty(side, side, 1024, length)
            latents, norm = torch.empty(32, length), Norm(*torch.empty(2, 1024), *torch.empty(2, 2, 1024), x, x)
        KERNELS.project_norm(latents, weight.to(dtype), norm)
        KERNELS.project_gradient(x, latents, weight)


def launch_sampler():
    spec = WORKLOADS["cifar"]
    Sampler(spec, tensors_of(Networks(spec).generator), KERNELS)(torch.zeros(2, 512, spec.config.latent_dim))


def launch_options():
    """The kernels and branches that augmentation, classes and schedules add."""
    schedule = {name: [(0, 1), (9, 0)] for name in SCHEDULED}
    options = {"conditional": True, "mirror": True, "schedule": schedule}
    for settings in ({"augment": AUGMENTATIONS, "penalty": "gp"}, {}):
        spec = spec_for(Config.preset("photos", **options, **settings), (3, 32, 32), classes=10)
        names = ("interpolate", "gather", "append_labels", "pack_inputs", "linear_head", "loss", "penalty", "scale_add")
        names += ("embedding_gradient", "tanh_backward", "adam", "uniform")
        ops = Ops(**{name: getattr(KERNELS, name) if name in names else lambda *args: None for name in OPS})
        Engine(spec, feed_of(spec, "cpu", ops), initial_state(spec), torch.bfloat16, ops).step()


def _launch_public_ops(cases):
    lam, log_loss, soft_mean = torch.ones((), requires_grad=True), load_kernel("log_loss"), load_kernel("soft_mean")
    counts, dtypes = (64, 5, 1, 4096, 4096, 4096), (torch.bfloat16, torch.float32) * 3
    for kind, count, dtype in list(zip(MEANS * 2, counts, dtypes, strict=True))[:cases]:
        logits = torch.zeros(count, 16, dtype=dtype, requires_grad=True)
        soft_mean(log_loss(logits, True, 0.01).to(dtype), lam, kind).backward()
