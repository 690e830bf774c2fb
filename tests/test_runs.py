"""Checkpoints and the run folder."""

import errno
import json
import os
import shutil
import signal

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import fastgman
from fastgman import RunError
from tests.support.common import (
    ROOT,
    assert_equal_states,
    assert_near,
    assert_same_changes,
    noise_images,
    small_trainer,
    state_of,
)

CHECKPOINT = "checkpoint.safetensors"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def after_step(trainer, number, action):
    step = trainer._backend.step

    def hooked(*inputs):
        step(*inputs)
        if trainer.steps + 1 == number:
            action()

    trainer._backend.step = hooked


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_a_saved_run_opens_with_the_same_samples_and_a_grid_of_them(tmp_path, channels):
    trainer = small_trainer(tmp_path / "é run", data=noise_images(channels=channels)).fit(3)
    for path in (tmp_path / "é run", str(tmp_path / "é run" / CHECKPOINT)):
        run = fastgman.load(path)
        assert (run.steps, run.config) == (3, trainer.config)
        assert torch.equal(run.sample(9, seed=1), trainer.sample(9, seed=1))
        assert_equal_states(run.discriminators()[2].state_dict(), trainer.discriminators()[2].state_dict())
    grid = np.atleast_3d(Image.open(tmp_path / "é run" / "samples.png"))
    assert np.array_equal(grid[18:34, 36:52], trainer.sample(100, seed=0)[12].permute(1, 2, 0))
    assert fastgman.Config(**json.loads((tmp_path / "é run" / "config.json").read_text())) == trainer.config


def test_without_a_folder_nothing_is_written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    small_trainer().fit(2)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_a_resumed_run_equals_an_unbroken_one(tmp_path, backend):
    small_trainer(tmp_path, backend).fit(4)
    resumed = small_trainer(tmp_path, backend)
    assert resumed.steps == 4
    assert_equal_states(state_of(resumed.fit(8)), state_of(small_trainer(None, backend).fit(8)))


@pytest.mark.parametrize(("first", "second"), [("auto", "reference"), ("reference", "auto")])
def test_a_checkpoint_does_not_depend_on_the_backend(tmp_path, first, second):
    settings = {"diverse": True, "discriminators": 5, "precision": "fp32"}
    writer = small_trainer(tmp_path, first, **settings).fit(4)
    reader, saved = small_trainer(tmp_path, second, **settings), load_file(tmp_path / CHECKPOINT)
    assert_equal_states(state_of(reader), saved)
    assert torch.equal(saved["discriminators.4.head.weight"], writer.discriminators()[4].head.weight)
    writer.step(), reader.step()
    assert_same_changes(state_of(reader), state_of(writer), saved, 1e-2, floor=1e-7)


def test_a_checkpoint_of_format_1_opens_whole_and_resumes(tmp_path):
    stored = ROOT / "tests" / "stored"
    shutil.copy(stored / "format-1.safetensors", tmp_path / CHECKPOINT)
    run = fastgman.load(tmp_path)
    assert_near(run.sample(4, seed=0).float(), torch.from_numpy(np.load(stored / "format-1-samples.npy")).float(), 1e-3)
    trainer = fastgman.Trainer(None, run.config, tmp_path, progress=False)
    assert_equal_states(state_of(trainer), load_file(stored / "format-1.safetensors"))
    assert trainer.fit(run.steps + 1).steps == fastgman.load(tmp_path).steps == 201


def test_another_run_is_refused_with_what_differs(tmp_path):
    small_trainer(tmp_path).fit(2)
    before = contents(tmp_path)
    with pytest.raises(RunError, match=r"lr is 0\.001 there and 0\.5 here"):
        small_trainer(tmp_path, lr=0.5)
    with pytest.raises(RunError, match="other data"):
        small_trainer(tmp_path, data=noise_images(seed=1))
    assert contents(tmp_path) == before


def test_two_trainers_cannot_write_one_run(tmp_path):
    first, second = small_trainer(tmp_path), small_trainer(tmp_path, seed=1)

    def intrude():
        with pytest.raises(RunError, match="another trainer is writing"):
            second.fit(1)

    after_step(first, 1, intrude)
    first.fit(2)
    with pytest.raises(RunError, match="another trainer has saved"):
        second.fit(1)
    assert fastgman.load(tmp_path).config.seed == 0


def test_ctrl_c_saves_the_finished_step(tmp_path):
    trainer = small_trainer(tmp_path)
    after_step(trainer, 3, lambda: signal.raise_signal(signal.SIGINT))
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background shell ignores the signal
    with pytest.raises(KeyboardInterrupt):
        trainer.fit(100)
    signal.signal(signal.SIGINT, before)
    assert_equal_states(load_file(tmp_path / CHECKPOINT), state_of(small_trainer().fit(3)))


def test_a_run_saves_as_it_goes(tmp_path):
    small_trainer(tmp_path).fit(2, save_seconds=0)
    assert sorted(path.name for path in (tmp_path / "samples").iterdir()) == ["step-0000001.png", "step-0000002.png"]


def test_a_full_disk_leaves_the_last_checkpoint(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    trainer = small_trainer(tmp_path).fit(2)
    before = contents(tmp_path)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(RunError, match="No space left"):
        trainer.fit(4)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("poisoned", [3, 5])
def test_divergence_never_replaces_the_checkpoint(tmp_path, poisoned):
    trainer = small_trainer(tmp_path).fit(2)
    before = contents(tmp_path)
    after_step(trainer, poisoned, lambda: trainer._backend._flat.weights.fill_(torch.nan))
    with pytest.raises(RunError, match=r"diverged.*step 2 is kept"):
        trainer.fit(5)
    assert contents(tmp_path) == before


def test_a_bad_checkpoint_gets_a_clear_error(tmp_path):
    small_trainer(tmp_path).fit(1)
    file = tmp_path / CHECKPOINT
    whole, state = file.read_bytes(), {name: tensor.clone() for name, tensor in load_file(file).items()}
    with safe_open(file, "pt") as opened:
        metadata = opened.metadata()
    faults = [
        (lambda: file.write_bytes(whole[:-9]), "damaged"),
        (lambda: file.write_bytes(whole[:-9] + bytes([whole[-9] ^ 1]) + whole[-8:]), "checksum"),
        (lambda: torch.save(state, file), "not a checkpoint"),
        (lambda: save_file(state, file), "not a fastgman checkpoint"),
        (lambda: save_file(state, file, metadata | {"format_version": "99"}), "format 99.*upgrade"),
        (lambda: save_file(state, file, metadata | {"config": "{}"}), "do not fit its config"),
    ]
    for spoil, message in faults:
        spoil()
        for open_run in (fastgman.load, small_trainer):
            with pytest.raises(RunError, match=message):
                open_run(tmp_path)
    with pytest.raises(RunError, match="no run at"):
        fastgman.load(tmp_path / "missing")
