"""A new run from a saved one's weights."""

import shutil

import numpy as np
import pytest
import torch

import fastgman
from fastgman import Config, RunError, Trainer
from fastgman.cli import main
from tests.support.common import SMALL, assert_equal_states, noise_images, small_trainer, state_of


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    small_trainer(folder, schedule={"lr": [(0, 1e-2)]}).fit(4)
    return folder


def tuned(source, out=None, data=None, **settings):
    data = noise_images(seed=1) if data is None else data
    return Trainer(data, Config(**SMALL | settings), out, init_from=source, progress=False)


@pytest.mark.parametrize("count", [1, 3, 11])
def test_it_takes_the_networks_that_both_have_and_nothing_else(source, count):
    saved, fresh = fastgman.load(source).state, state_of(small_trainer(discriminators=count, seed=5))
    taken = ("generator.", "average.", "discriminators.0.", "discriminators.1.", "discriminators.2.")
    trainer = tuned(source, discriminators=count, seed=5)
    assert_equal_states(state_of(trainer), {name: (saved if name.startswith(taken) else fresh)[name] for name in fresh})
    assert torch.equal(trainer.sample(4, seed=0), fastgman.load(source).sample(4, seed=0))


def test_the_same_call_resumes_even_when_the_source_has_gone(source, tmp_path):
    copy = shutil.copytree(source, tmp_path / "a")
    tuned(copy, tmp_path / "b").fit(2)
    shutil.rmtree(copy)
    assert_equal_states(state_of(tuned(copy, tmp_path / "b").fit(4)), state_of(tuned(source).fit(4)))


def test_a_start_that_failed_lends_nothing_to_the_next(source, tmp_path):
    tuned(source, tmp_path, lr=1e6).save()
    assert Trainer(noise_images(seed=1), None, tmp_path, init_from=source).config.lr == Config().lr
    afresh = small_trainer(tmp_path, data=noise_images(seed=1), lr=1e6)
    assert_equal_states(state_of(afresh), state_of(small_trainer()))


def test_a_folder_whose_run_began_otherwise_is_refused(source, tmp_path):
    small_trainer(tmp_path, data=noise_images(seed=1)).fit(1)
    with pytest.raises(RunError, match="did not start from"):
        tuned(source, tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"width": 32}, r"generator\.\S+ is \(.*\) there and \(.*\) here"),
        ({"diverse": True}, r"discriminators\.1\."),
        ({"data": noise_images(channels=3)}, r"is \(\S+, 1, 4, 4\) there and \(\S+, 3, 4, 4\) here.*--channels 1"),
    ],
)
def test_shapes_that_do_not_fit_are_refused_by_name(source, tmp_path, change, message):
    with pytest.raises(RunError, match=message):
        tuned(source, tmp_path, **change)
    assert not list(tmp_path.iterdir())


def test_the_command_inherits_the_settings_and_fits_the_data_to_the_networks(source, tmp_path):
    np.save(tmp_path / "larger.npy", noise_images(side=32))
    line = ["train", str(tmp_path / "larger.npy"), "--init-from", str(source), "--lr", "1e-4"]
    for steps in "12":
        assert main([*line, "--out", str(tmp_path / "run"), "--steps", steps]) == 0
    run = fastgman.load(tmp_path / "run")
    assert (run.steps, run.config) == (2, Config(**SMALL, lr=1e-4, penalty="r1", image_size=(16, 16)))
