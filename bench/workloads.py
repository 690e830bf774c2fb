"""The workloads that every speed figure refers to."""

import os
from dataclasses import replace
from math import prod

import torch
from torch import Tensor

from fastgman import Config
from fastgman.models.spec import RunSpec

TINY_VARIABLE = "FASTGMAN_BENCH_TINY"
TINY = bool(os.environ.get(TINY_VARIABLE))  # for a dry run, whose times mean nothing
_MOST_IMAGES, _MOST_BYTES = 2000, 2**26


def toy(config: Config) -> Config:
    return replace(config, batch_size=2, width=16, discriminators=min(config.discriminators, 5))


def workload(config: Config, shape: tuple[int, int, int]) -> RunSpec:
    return RunSpec(toy(config), (shape[0], 16, 16)) if TINY else RunSpec(config, shape)


def _paper(**settings: object) -> Config:
    return Config.preset("paper", **({"diverse": False} | settings))


def _narrow(count: int) -> RunSpec:
    return workload(_paper(discriminators=count, batch_size=16, width=32, dropout=None), (1, 32, 32))


WORKLOADS = {
    "mnist": workload(_paper(), (1, 32, 32)),
    "mnist-plain": workload(_paper(dropout=None), (1, 32, 32)),
    "mnist-diverse": workload(_paper(diverse=True), (1, 32, 32)),
    "default": workload(Config(), (1, 32, 32)),
    "cifar": workload(_paper(width=256), (3, 32, 32)),
    "large": workload(_paper(width=512, batch_size=64, dropout=None), (3, 64, 64)),
    "many": _narrow(24),
    "wgan-gp": workload(Config.preset("wgan-gp", width=256, batch_size=64), (3, 32, 32)),
    "photos": workload(Config.preset("photos"), (3, 32, 32)),
    "huge": workload(_paper(discriminators=3, batch_size=16, width=512, dropout=None), (3, 256, 256)),
}
# The tests that run on a CPU loop over these alone.
LIGHT_WORKLOADS = {name: spec for name, spec in WORKLOADS.items() if name not in ("photos", "huge")}
BY_COUNT = {f"N={count}": _narrow(count) for count in (1, 2, 4, 8, 16, 32, 64)}
# On this workload fastgman is handed the discriminators as plain modules, the same ones that the rivals run.
OWN = "own"
EVERY_WORKLOAD = WORKLOADS | {OWN: workload(Config(width=256, batch_size=100), (3, 32, 32))} | BY_COUNT


def images_for(spec: RunSpec, count: int | None = None) -> Tensor:
    """uint8 [count, C, H, W] of noise. A step's time does not depend on what the images show."""
    count = count or min(_MOST_IMAGES, _MOST_BYTES // prod(spec.shape))
    return torch.randint(256, (count, *spec.shape), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
