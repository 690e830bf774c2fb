"""The workloads that every speed figure refers to."""

from dataclasses import replace

import torch
from torch import Tensor

from fastgman import Config
from fastgman.models.spec import RunSpec


def _paper(**settings: object) -> Config:
    return Config.preset("paper", **({"diverse": False} | settings))


WORKLOADS = {
    "mnist": RunSpec(_paper(), (1, 32, 32)),
    "mnist-plain": RunSpec(_paper(dropout=None), (1, 32, 32)),
    "mnist-diverse": RunSpec(_paper(diverse=True), (1, 32, 32)),
    "default": RunSpec(Config(), (1, 32, 32)),
    "cifar": RunSpec(_paper(width=256), (3, 32, 32)),
    "large": RunSpec(_paper(width=512, batch_size=64, dropout=None), (3, 64, 64)),
    "many": RunSpec(_paper(discriminators=24, batch_size=16, width=32, dropout=None), (1, 32, 32)),
    "wgan-gp": RunSpec(Config.preset("wgan-gp", width=256, batch_size=64), (3, 32, 32)),
}
BY_COUNT = {
    f"N={count}": replace(WORKLOADS["many"], config=replace(WORKLOADS["many"].config, discriminators=count))
    for count in (1, 2, 4, 8, 16, 32, 64)
}
EVERY_WORKLOAD = WORKLOADS | BY_COUNT


def images_for(workload: RunSpec, count: int = 2000) -> Tensor:
    """uint8 [count, C, H, W] of noise. A step's time does not depend on what the images show."""
    shape = (count, *workload.shape)
    return torch.randint(256, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
