"""Samples from a run: what they equal, and what they do not depend on."""

import random

import numpy as np
import pytest
import torch
from torch import nn

from fastgman import Config, Run, SettingError, Trainer
from fastgman.engine.dispatch.plan import KERNEL, Plan
from fastgman.models.spec import RunSpec
from fastgman.models.state import AVERAGE, GENERATOR, initial_state
from fastgman.runs import rendering
from tests.support.common import DEVICE, SMALL, assert_near, needs_triton, noise_images, seeded


def random_run(shape=(3, 16, 16), classes=(), counts=None, **settings):
    """Its weights are far from a new run's, whose images are all grey and whose batch norms do nothing."""
    config = Config(**SMALL | settings, conditional=bool(classes))
    spec = RunSpec(config, shape, classes=tuple(classes), class_counts=counts or (1,) * len(classes))
    state, source = initial_state(spec), seeded()
    for name, tensor in state.items():
        if name.startswith((GENERATOR, AVERAGE)):
            tensor.add_(0.15 * torch.randn(tensor.shape, generator=source))
    return Run(spec, state, DEVICE, "")


def latents_of(count, seed):
    return 2 * torch.rand(count, SMALL["latent_dim"], generator=seeded(seed)) - 1


def assert_same_pixels(samples, images):
    """Only a value that lies at the middle between two levels may round the other way."""
    assert samples.float().std(0).mean() > 3
    assert (samples - 127.5 * (images.detach() + 1)).abs().max() < 0.51


@pytest.mark.parametrize(
    ("shape", "settings"), [((1, 32, 32), {"width": 32}), ((3, 16, 16), {"ema": None}), ((4, 24, 40), {})]
)
def test_samples_are_the_plain_generators_images_of_the_seeds_latents(shape, settings):
    run = random_run(shape, **settings)
    assert_same_pixels(run.sample(70, seed=3), run.generator()(latents_of(70, 3)))


def test_the_statistics_are_those_that_torch_measures_on_the_calibration_batches(monkeypatch):
    monkeypatch.setitem(rendering._MAP_VALUES, DEVICE.type, 2**18)  # several passes, of several batches
    run = random_run((3, 32, 32))
    generator, batches = run.generator(), latents_of(24 * 42, 2**31 - 1).split(42)
    torch.optim.swa_utils.update_bn(batches, generator)
    for name, buffer in run.generator().named_buffers():
        if "running" in name:
            assert_near(buffer, generator.get_buffer(name), 1e-5, name)


@needs_triton
def test_the_kernels_give_the_same_samples(monkeypatch):
    plan = Plan(DEVICE, required=True)
    monkeypatch.setattr(rendering, "planned_ops", lambda device: plan.ops)
    monkeypatch.setitem(rendering._LARGEST_BATCH, DEVICE.type, 2)
    run = random_run((3, 16, 24))
    assert_same_pixels(run.sample(3, seed=0), run.generator()(latents_of(3, 0)))
    choices = [(call.partition("(")[0], found.choice) for call, found in plan.findings.items()]
    assert choices == [("conv_transpose", KERNEL), ("transpose_tanh", KERNEL)]


class Noisy(nn.Linear):
    def forward(self, z):
        x = super().forward(z).view(-1, 1, 16, 16)
        return (x + torch.randn_like(x) + random.random() + np.random.rand()).tanh()


@pytest.mark.parametrize("own", [False, True])
def test_a_sample_depends_neither_on_the_count_nor_on_how_it_is_fetched(own, monkeypatch):
    run = random_run((1, 16, 16))
    if own:
        run = Trainer(noise_images(), run.config, generator=Noisy(8, 256), progress=False).fit(1).snapshot()
    many = run.sample(1100, seed=3)
    assert len(many.flatten(1).unique(dim=0)) == 1100
    monkeypatch.setitem(rendering._SPAN_VALUES, DEVICE.type, 1)
    for count in (1, 65, 1030):
        assert torch.equal(run.sample(count, seed=3), many[:count])
    assert torch.equal(torch.cat(list(run.batches(1100, seed=3))), many)


def test_the_built_in_generator_samples_without_the_global_generators(monkeypatch):
    run = random_run()
    before = torch.get_rng_state()
    monkeypatch.delattr(torch, "set_rng_state")  # putting it back would undo another thread's draws
    run.sample(3, seed=0)
    assert torch.equal(torch.get_rng_state(), before)


def test_given_latents_give_their_images():
    run, z = random_run(), latents_of(70, 4)
    wanted = run.sample(70, seed=4)
    for latents in (z, z.double().requires_grad_(), z.numpy().astype(">f8"), z[..., None, None], z.to(DEVICE)):
        assert torch.equal(run.sample(latents=latents), wanted)
    assert torch.equal(run.sample(70, latents=z), wanted)
    walk = torch.cat(list(run.batches(latents=z[[5, 9]], between=7)))
    assert len(walk) == 7
    assert (walk[[0, -1]].int() - wanted[[5, 9]]).abs().max() <= 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "give a count"),
        ({"count": 0}, "count must be"),
        ({"count": 2, "latents": torch.zeros(3, 8)}, "count for 2 and latents for 3"),
        ({"latents": torch.zeros(8)}, r"shape \[n, 8\]; got \[8\]"),
        ({"latents": torch.zeros(0, 8)}, "too few values in latents"),
        ({"latents": torch.zeros(1, 8), "between": 3}, "too few values in latents"),
        ({"latents": np.zeros((3, 8), int)}, "floating-point.*got int64"),
        ({"latents": torch.full((3, 8), torch.nan)}, "must be finite"),
        ({"count": 2, "label": 0}, "no classes.*conditional=True"),
    ],
)
def test_bad_arguments_are_named_at_the_call(arguments, message):
    with pytest.raises(SettingError, match=message):
        random_run().batches(**arguments)


PETS = ("cat", "dog", "emu")


def test_a_label_is_a_name_a_number_or_one_for_each_sample():
    run, z = random_run(classes=PETS), latents_of(70, 0)
    labels = torch.arange(70) % 3
    assert run.classes == list(PETS)
    mixed = run.sample(seed=0, label=labels)
    assert_same_pixels(mixed, run.generator()(z, labels))
    assert torch.equal(run.sample(latents=z, label=[PETS[label] for label in labels]), mixed)
    for label in (1, "dog", torch.tensor(1), np.int64(1)):
        assert torch.equal((run.sample(70, 0, label=label) == mixed).flatten(1).all(1), labels == 1)
    for label, message in (("cow", "no class 'cow'"), ([0, 1], "count for 3 and label for 2"), ([[0]], "one label")):
        with pytest.raises(SettingError, match=message):
            run.sample(3, label=label)


def test_labels_are_drawn_as_in_the_data_whatever_the_count(monkeypatch):
    run = random_run(classes=PETS, counts=(3, 0, 1))
    samples, labels = map(torch.cat, zip(*run.labelled_batches(2000, seed=0), strict=True))
    assert (labels.bincount() / 2000).tolist() == pytest.approx([0.75, 0, 0.25], abs=0.03)
    assert torch.equal(run.sample(latents=latents_of(2000, 0), label=labels), samples)
    monkeypatch.setitem(rendering._SPAN_VALUES, DEVICE.type, 1)
    assert torch.equal(run.sample(150, seed=0), samples[:150])


def test_a_conditional_generators_statistics_fit_the_datas_labels():
    run = random_run(classes=PETS, counts=(1, 0, 9))
    inputs = latents_of(3000, 1), 2 * (torch.arange(3000) % 10 > 0).long()
    assert_near(run.generator()(*inputs), run.generator().train()(*inputs), 0.05)


def test_a_walk_keeps_its_label():
    run, z = random_run(classes=PETS), latents_of(3, 0)
    walks = torch.cat(list(run.batches(latents=z, label=["emu", "cat"], between=2)))
    assert (walks.int() - run.sample(latents=z[[0, 1, 1, 2]], label=[2, 2, 0, 0])).abs().max() <= 1


class BatchStatistics(nn.Module):
    """Its samples depend on the rest of their batch even in evaluation mode."""

    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(8, 256), nn.BatchNorm1d(256, track_running_stats=False)

    def forward(self, latents, labels):
        return self.norm(self.linear(latents + labels[:, None])).tanh().view(-1, 1, 16, 16)


@pytest.mark.parametrize("label", [None, 1])
def test_a_generator_that_uses_its_batchs_statistics_gives_the_same_first_samples_at_any_count(label):
    config, labels = Config(**SMALL, conditional=True), torch.arange(37) % 2
    trainer = Trainer(noise_images(), config, generator=BatchStatistics(), labels=labels, progress=False)
    assert torch.equal(trainer.sample(3, seed=0, label=label), trainer.sample(600, seed=0, label=label)[:3])
    latents = torch.rand(3, 8)
    assert torch.equal(trainer.sample(latents=latents, label=0), trainer.sample(latents=latents, label=0))
