"""The sizes at which features are timed, and trainers of those sizes."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest
import torch

from fastgman import Config, Trainer
from fastgman.models.networks import Networks
from fastgman.utils.devices import choose_device

from ..workloads import EVERY_WORKLOAD, TINY, images_for, workload

DEVICE = choose_device(None)
SPECS = EVERY_WORKLOAD | {
    "small": workload(Config(discriminators=2, batch_size=12, width=48), (1, 16, 16)),
    "large": workload(Config(discriminators=3, batch_size=18, width=192), (3, 64, 64)),
}
COUNTS = {"small": 64, "large": 64 if TINY else 1000}  # of images to read, to draw or to score
CLASSES = 10
TRAINING_IMAGES = 200
needs_a_gpu = pytest.mark.skipif(
    DEVICE.type != "cuda" and not TINY, reason="on a CPU it is slow, and tells nothing new"
)


def sizes(*workloads: Any) -> pytest.MarkDecorator:
    """Small and large, and any workloads for which the feature has a target."""
    return pytest.mark.parametrize("size", ["small", "large", *workloads])


def labels_for(count: int) -> torch.Tensor:
    return torch.arange(count) % CLASSES


def trainer_for(
    size: str, out: Path | None = None, backend: str = "auto", own: str | None = None, **settings: Any
) -> Trainer:
    """`own` names a built-in network to hand in as a plain module."""
    spec = SPECS[size]
    config = replace(spec.config, **settings)
    options = {own: getattr(Networks(spec), own)} if own else {}
    labels = labels_for(TRAINING_IMAGES) if config.conditional else None
    images = images_for(spec, TRAINING_IMAGES)
    return Trainer(images, config, out, labels=labels, backend=backend, progress=False, **options)
