"""Each feature as users call it, on shapes that nothing was tuned for, and beside what it should be compared with."""

import subprocess
import sys
from dataclasses import replace
from functools import partial
from statistics import median

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import fastgman
from bench.timing import seconds_of, wait
from bench.workloads import images_for
from fastgman import Config, Trainer
from fastgman.functional import soft_mean, squashed_log_loss
from fastgman.models.networks import Networks
from fastgman.models.spec import RunSpec
from fastgman.training.pace import FitOptions
from fastgman.utils.devices import choose_device, deterministic_mode, has_bf16

DEVICE, TURNS = choose_device(None), 5
SIZES = {
    "small": RunSpec(Config(discriminators=2, batch_size=12, width=48), (1, 16, 16)),
    "large": RunSpec(Config(discriminators=3, batch_size=18, width=192), (3, 64, 64)),
}
COUNTS = {"small": 64, "large": 2000}  # of images to read or to draw
pytestmark = pytest.mark.parametrize("size", SIZES)


@pytest.fixture
def time(benchmark, measurements, size):
    """Times a call, in turn with the one that it stands beside."""

    def measure(feature, call, beside=None, other=None, least=0.2, turns=TURNS):
        pairs = []
        benchmark.pedantic(
            lambda: pairs.append([seconds_of(each, least) for each in (call, other) if each]), rounds=turns
        )
        ratio = round(median(ours / theirs for ours, theirs in pairs), 3) if other else None
        ms = round(1e3 * median(pair[0] for pair in pairs), 3)
        measurements.add_feature({"feature": feature, "size": size, "ms": ms, "beside": beside, "ratio": ratio})

    return measure


def trainer_for(size, out=None, backend="auto", own=(), **settings):
    spec, networks = SIZES[size], Networks(SIZES[size])
    networks = {name: getattr(networks, name) for name in own}
    config = replace(spec.config, **settings)
    return Trainer(images_for(spec, 200), config, out, backend=backend, progress=False, **networks)


@pytest.mark.parametrize(
    ("feature", "options"),
    [
        ("step", {}),
        ("no penalty", {"penalty": None}),
        ("gp", {"penalty": "gp"}),
        ("dropout", {"dropout": 0.3}),
        ("boosting", {"aggregate": "f-boost"}),
        ("own generator", {"own": ["generator"]}),
        ("own discriminators", {"own": ["discriminators"]}),
    ],
)
def test_a_kind_of_step(time, size, feature, options):
    ours, reference = (trainer_for(size, backend=backend, **options) for backend in ("auto", "reference"))
    time(feature, ours.step, "the reference", reference.step, turns=3)


def test_an_own_batch(time, size):
    trainer = trainer_for(size)
    real = images_for(SIZES[size], trainer.config.images_per_step).to(DEVICE) / 127.5 - 1
    time("own batch", partial(trainer.step, real), "a drawn batch", trainer.step)


def test_fit_with_logging(time, size, tmp_path):
    """Stretches of one long fit, so that the time holds its pauses but no final save."""
    logged, bare = trainer_for(size, tmp_path), trainer_for(size)
    loop = logged.stepping(FitOptions(10**9), [])
    with deterministic_mode(DEVICE):
        time("a step of fit", partial(next, loop), "a bare step", bare.step, least=1.0, turns=7)
    loop.close()


def test_saving(time, size, tmp_path):
    trainer = trainer_for(size, tmp_path).fit(1)
    time("a step and a save", lambda: trainer.fit(trainer.steps + 1), least=0, turns=3)


def test_loading(time, size, tmp_path):
    trainer_for(size, tmp_path).fit(1)
    time("load", partial(fastgman.load, tmp_path), least=0, turns=3)


def test_sampling(time, size):
    trainer, count = trainer_for(size).fit(1), COUNTS[size]
    generator, latents = trainer.generator().to(DEVICE), torch.rand(count, trainer.config.latent_dim, device=DEVICE)
    plain = torch.no_grad()(lambda: [generator(part).cpu() for part in latents.split(64)])
    time(f"sample {count:,}", partial(trainer.sample, count), "the plain module", plain, least=0.1, turns=2)


def test_the_public_ops(time, size):
    logits = torch.randn((5, 20) if size == "small" else (64, 8192), device=DEVICE, requires_grad=True)

    def plain():
        values = (0.01 + 0.98 * logits.sigmoid()).log().mean(1)
        (values.softmax(0) * values).sum().backward()

    time(
        "the public ops",
        lambda: soft_mean(-squashed_log_loss(logits, True), 1.0).backward(),
        "the bare formulas",
        plain,
    )


def test_the_bank_module(time, size):
    spec = SIZES[size]
    bank = fastgman.nn.DiscriminatorBank(spec.shape, spec.config).to(DEVICE)
    members = nn.ModuleList(bank.to_modules()).to(memory_format=torch.channels_last)
    images = torch.rand(spec.config.batch_size, *spec.shape, device=DEVICE, requires_grad=True)

    def both_passes(forward, network):
        with torch.autocast(DEVICE.type, torch.bfloat16, has_bf16(DEVICE)):
            logits = forward(images).float()
        logits.mean().backward(inputs=list(network.parameters()), retain_graph=True)
        logits.square().mean().backward(inputs=[images])

    looped = partial(both_passes, lambda x: torch.stack([member(x) for member in members]), members)
    time("DiscriminatorBank", partial(both_passes, bank, bank), "a loop of modules", looped)


def test_reading_images(time, size, tmp_path):
    for index, image in enumerate(images_for(SIZES["large"], COUNTS[size])):
        Image.fromarray(image.permute(1, 2, 0).numpy()).save(tmp_path / f"{index}.png")

    def plain():
        return np.stack([Image.open(path) for path in sorted(tmp_path.iterdir())])

    time(f"read {COUNTS[size]:,} PNGs", partial(fastgman.load_images, tmp_path), "a loop of Pillow", plain, 0, 3)


@pytest.mark.parametrize("command", ["--help", "train", "sample", "doctor"])
def test_the_command_line(benchmark, measurements, size, command, tmp_path):
    spec, run = SIZES[size], tmp_path / "run"
    np.save(tmp_path / "images.npy", images_for(spec, COUNTS[size]))
    settings = [f"--{n.replace('_', '-')}={getattr(spec.config, n)}" for n in ("discriminators", "batch_size", "width")]
    arguments = {
        "train": [tmp_path / "images.npy", "--out", run, "--steps=1", *settings],
        "sample": [run, f"--count={COUNTS[size]}", "--out", tmp_path / "samples.npy"],
        "doctor": [f"--channels={spec.channels}", f"--image-size={spec.size[0]}", *settings],
    }.get(command, [])
    if command == "sample":
        trainer_for(size, run).fit(1)
    wait()
    benchmark.pedantic(subprocess.check_output, [[sys.executable, "-m", "fastgman", command, *arguments]])
    ms = round(1e3 * benchmark.stats["median"])
    measurements.add_feature({"feature": f"fastgman {command}", "size": size, "ms": ms, "beside": None, "ratio": None})
