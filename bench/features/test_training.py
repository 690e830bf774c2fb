"""Kinds of step, and the ways to start and to run a fit."""

from functools import partial

import pytest
import torch

import fastgman
from bench.features.sizes import DEVICE, SPECS, TRAINING_IMAGES, needs_a_gpu, sizes, trainer_for
from bench.workloads import OWN, TINY, images_for
from fastgman import Trainer
from fastgman.config.settings import AUGMENTATIONS
from fastgman.training.pace import FitOptions
from fastgman.utils.devices import deterministic_mode

CLOSELY = {"turns": 7}  # for a difference of a few per cent
KINDS = {
    "A step": {},
    "No penalty": {"penalty": None},
    "`gp`": {"penalty": "gp"},
    "Dropout": {"dropout": 0.3},
    "Boosting": {"aggregate": "f-boost"},
    "Own generator": {"own": "generator"},
    "Own discriminators": {"own": "discriminators"},
}
OPTIONS = {
    "Translation": {"augment": "translation"},
    "All three augmentations": {"augment": AUGMENTATIONS},
    "`mirror`": {"mirror": True},
    "`conditional`": {"conditional": True},
    "`relativistic`": {"objective": "relativistic"},
    "A schedule": {"schedule": {"lr": [(0, 3e-3), (10_000, 0)], "lam": [(0, 0), (10_000, 4)]}},
}


@sizes()
@pytest.mark.parametrize("kind", KINDS)
def test_a_kind_of_step(time, size, kind):
    ours, reference = (trainer_for(size, backend=backend, **KINDS[kind]) for backend in ("auto", "reference"))
    time(kind, ours.step, "the reference", reference.step)


@sizes()
def test_a_rectangle(time, size):
    side = SPECS[size].size[0]
    ours, reference = (trainer_for(size, None, each, image_size=(side, side + 8)) for each in ("auto", "reference"))
    time("Images 8 pixels wider", ours.step, "the reference", reference.step)


@sizes()
@pytest.mark.parametrize("option", OPTIONS)
def test_an_option(time, size, option):
    time(option, trainer_for(size, **OPTIONS[option]).step, "a plain step", trainer_for(size).step, **CLOSELY)


@pytest.mark.parametrize("size", ["default", "photos"])
def test_translation(time, size):
    augmented, plain = (trainer_for(size, augment=kinds) for kinds in ("translation", None))
    time("Translation", augmented.step, "a plain step", plain.step, **CLOSELY)


@sizes("mnist")
def test_a_registered_aggregate(time, size):
    fastgman.register_aggregate("soft", lambda losses, lam: (torch.softmax(lam * losses, 0) * losses).sum())
    registered, built_in = trainer_for(size, aggregate="soft"), trainer_for(size)
    time("A registered aggregate", registered.step, "a plain step", built_in.step, **CLOSELY)


@needs_a_gpu
@pytest.mark.parametrize("size", [OWN])
@pytest.mark.parametrize("network", ["generator", "discriminators"])
def test_own_networks(time, size, network):
    time(f"Own {network}", trainer_for(size, own=network).step, "a plain step", trainer_for(size).step)


@sizes()
def test_an_own_batch(time, size):
    trainer = trainer_for(size)
    real = images_for(SPECS[size], trainer.config.images_per_step).to(DEVICE) / 127.5 - 1
    time("An own batch", partial(trainer.step, real), "a plain step", trainer.step)


@sizes()
@pytest.mark.parametrize("way", ["with a folder", "with a callback at every step"])
def test_a_step_of_fit(time, size, way, tmp_path):
    """Stretches of one long fit, so that the time holds its pauses but no final save."""
    if way == "with a folder":
        loop = trainer_for(size, tmp_path).stepping(FitOptions(10**9), [])
    else:
        loop = trainer_for(size).stepping(FitOptions(10**9, callback=lambda *_: None, callback_every=1), [])
    with deterministic_mode(DEVICE):
        time(f"A step of `fit` {way}", partial(next, loop), "a plain step", trainer_for(size).step, 0.3, 5)
    loop.close()


@needs_a_gpu
@pytest.mark.parametrize("size", ["default"])
def test_a_whole_fit(time, size, tmp_path):
    """Its last save is in the time."""
    logged, bare, count = trainer_for(size, tmp_path), trainer_for(size), 2 if TINY else 20_000

    def bare_steps():
        for _ in range(count):
            bare.step()

    time(f"`fit` with a folder, {count:,} steps", lambda: logged.fit(logged.steps + count), "plain steps", bare_steps)


@sizes()
def test_saving_and_starting_again(time, size, tmp_path):
    trainer, images = trainer_for(size, tmp_path), images_for(SPECS[size], TRAINING_IMAGES)
    time("A step and a save", lambda: trainer.fit(trainer.steps + 1), least=0, turns=2)
    time("`load`", partial(fastgman.load, tmp_path), least=0)

    def first_step(config=None, out=None, **options):
        return lambda: Trainer(images, config, out, progress=False, **options).step()

    afresh = first_step(trainer.config)
    time("Resuming, to the first step", first_step(out=tmp_path), "a new run", afresh, least=0)
    time("`init_from`, to the first step", first_step(init_from=tmp_path), "a new run", afresh, least=0)
