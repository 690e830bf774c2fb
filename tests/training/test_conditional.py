"""Runs that learn classes, from the labels that they are given to the checkpoint."""

import numpy as np
import pytest
import torch
from PIL import Image

import fastgman
from fastgman import Config, DataError, RunError, SettingError, Trainer
from fastgman.data.images import Reading
from tests.support.common import SMALL, assert_equal_states, noise_images, seeded, small_trainer, state_of

NAMES = ["owl", "cat", "émeu"] * 12 + ["owl"]
EVERYTHING = {
    "augment": ("translation", "cutout", "colour"),
    "mirror": True,
    "image_size": (16, 24),
    "schedule": {"lr": [(0, 3e-3), (10, 0)], "lam": [(1, -1), (8, 2)]},
}


def conditional(out=None, labels=NAMES, data=None, backend="auto", **settings):
    data, config = noise_images() if data is None else data, Config(**SMALL, conditional=True, **settings)
    return Trainer(data, config, out, labels=labels, backend=backend, progress=False)


@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_an_augmented_and_scheduled_run_resumes_exactly_in_mid_slope(tmp_path, backend):
    data = noise_images(channels=3)
    conditional(tmp_path, data=data, backend=backend, **EVERYTHING).fit(3)
    resumed = Trainer(data, None, tmp_path, labels=NAMES, backend=backend, progress=False).fit(6)
    assert_equal_states(state_of(resumed), state_of(conditional(data=data, backend=backend, **EVERYTHING).fit(6)))
    run = fastgman.load(tmp_path)
    assert (run.config, run.classes, run.spec.class_counts) == (resumed.config, ["cat", "owl", "émeu"], (12, 13, 12))
    assert torch.equal(run.sample(3, 0, label="owl"), resumed.sample(3, 0, label="owl"))
    assert not torch.equal(run.sample(3, 0, label="owl"), run.sample(3, 0, label="cat"))


def test_other_labels_are_other_data(tmp_path):
    conditional(tmp_path).fit(1)
    with pytest.raises(RunError, match="other data"):
        conditional(tmp_path, labels=sorted(NAMES))


def test_a_step_takes_labels_by_name_or_by_number():
    real = torch.rand(24, 1, 16, 16, generator=seeded()) * 2 - 1

    def after(labels):
        trainer = conditional(labels=np.arange(37) % 3 + 1, critic_steps=2)
        trainer.step(real, labels=labels)
        return state_of(trainer)

    by_number = after(torch.tensor([1, 3] * 12))
    assert_equal_states(after(["1", "3"] * 12), by_number)
    with pytest.raises(AssertionError):
        assert_equal_states(after([1, 3] * 6 + [2, 3] * 6), by_number)


def test_given_labels_stay_with_their_images_when_bad_ones_are_skipped(tmp_path):
    for shade in (0, 2, 3):
        Image.new("L", (16, 16), 60 * shade).save(tmp_path / f"{shade}.png")
    (tmp_path / "1.png").write_text("not a picture")
    with pytest.warns(UserWarning, match="skipped"):
        trainer = conditional(data=Reading(tmp_path, skip_bad=True), labels=["b", "lost", "a", "b"])
    assert (trainer.classes, trainer._samples.labels.indices.tolist()) == (["a", "b"], [1, 0, 1])


def test_trainers_on_one_reading_share_their_samples():
    reading = Reading(noise_images())
    assert conditional(data=reading)._samples is conditional(data=reading, seed=1)._samples
    assert conditional(data=reading)._samples is not conditional(data=reading, labels=sorted(NAMES))._samples
    assert small_trainer(data=reading)._samples.labels is None


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: conditional(labels=None), DataError, "conditional=True needs labels.*the data came without"),
        (lambda: conditional(labels=NAMES[1:]), DataError, "37 images and 36 labels"),
        (lambda: conditional(labels=[7] * 37), DataError, "two classes"),
        (lambda: conditional(data=noise_images(1001), labels=range(1001)), DataError, "2 to 1,000 classes"),
        (lambda: conditional(data="demo"), SettingError, "demo came with some"),
        (lambda: Trainer(noise_images(), labels=NAMES), SettingError, "conditional=True"),
        (lambda: conditional().step(torch.zeros(12, 1, 16, 16)), SettingError, "together"),
        (lambda: conditional().step(labels=NAMES[:12]), SettingError, "together"),
        (lambda: conditional().step(torch.zeros(12, 1, 16, 16), labels=NAMES), SettingError, "each of the 12"),
        (lambda: conditional().step(torch.zeros(12, 1, 16, 16), labels=[3] * 12), SettingError, "3"),
        (lambda: small_trainer().step(torch.zeros(12, 1, 16, 16), labels=[0] * 12), SettingError, "is not"),
    ],
)
def test_labels_that_do_not_fit_are_refused(call, error, message):
    with pytest.raises(error, match=message):
        call()
