"""Sampling from a run, judging it, and reading images."""

from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image

import fastgman
from bench.features.containers import CONTAINERS
from bench.features.sizes import COUNTS, DEVICE, sizes, trainer_for
from bench.workloads import TINY


@sizes("default")
def test_sampling(time, size):
    trainer, count = trainer_for(size).fit(1), COUNTS.get(size, 64 if TINY else 10_000)
    generator, latents = trainer.generator().to(DEVICE), torch.rand(count, trainer.config.latent_dim, device=DEVICE)

    @torch.no_grad()
    def plain():
        return [generator(part).cpu() for part in latents.split(500 if DEVICE.type == "cuda" else 64)]

    feature = "`sample(n)`" if size in COUNTS else f"`sample({count:_})`"
    time(feature, partial(trainer.sample, count), "the plain module", plain, turns=2)


@sizes()
def test_sampling_by_label(time, size):
    conditional, plain = (trainer_for(size, conditional=each).fit(1) for each in (True, False))
    by_label = partial(conditional.sample, COUNTS[size], label=3)
    time("`sample(n, label=3)`", by_label, "`sample(n)`", partial(plain.sample, COUNTS[size]), turns=2)


@sizes()
def test_an_animation(time, size, tmp_path):
    run = trainer_for(size).fit(1).snapshot()
    time("A GIF of 16 walks", partial(run.save_samples, tmp_path / "walks.gif"), least=0, turns=1)


@sizes()
def test_judging_a_run(time, size, saved_images):
    run, data, count = trainer_for(size).fit(1).snapshot(), saved_images(size), COUNTS[size]
    time("`evaluate` on n, with the classifier", partial(fastgman.evaluate, run, data, count=count), least=0, turns=1)
    time("`diagnose` on n", partial(fastgman.diagnose, run, data, count=count), least=0, turns=1, cold=True)


@sizes()
@pytest.mark.parametrize("container", CONTAINERS)
def test_reading_images(time, size, container, saved_images):
    path, folder = saved_images(size, container), saved_images(size, "a folder of PNGs")

    def plain():
        return np.stack([Image.open(file) for file in sorted(folder.glob("*/*.png"))])

    read = partial(fastgman.load_images, path, progress=False)
    time(f"Reading n from {container}", read, "a Pillow loop over the PNGs", plain, least=0, turns=2)
