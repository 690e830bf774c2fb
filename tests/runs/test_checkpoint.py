"""Checkpoints: what they hold, earlier formats, and damage."""

import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import fastgman
from fastgman import RunError
from fastgman.runs.checkpoint import Checkpoint, write_checkpoint
from fastgman.utils.run_files import CHECKPOINT
from tests.support.common import (
    ROOT,
    assert_equal_states,
    assert_near,
    assert_same_changes,
    noise_images,
    small_spec,
    small_trainer,
    state_of,
)


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_a_saved_run_opens_with_the_same_samples_and_a_grid_of_them(tmp_path, channels):
    trainer = small_trainer(tmp_path / "é run", data=noise_images(channels=channels)).fit(3)
    for path in (tmp_path / "é run", str(tmp_path / "é run" / CHECKPOINT)):
        run = fastgman.load(path)
        assert (run.steps, run.config) == (3, trainer.config)
        assert torch.equal(run.sample(9, seed=1), trainer.sample(9, seed=1))
        assert_equal_states(run.discriminators()[2].state_dict(), trainer.discriminators()[2].state_dict())
    grid = np.atleast_3d(Image.open(tmp_path / "é run" / "samples.png"))
    assert np.array_equal(grid[31 + 98 :: 6, 2 * 98 :: 6][:16, :16], trainer.sample(100, seed=0)[12].permute(1, 2, 0))
    assert fastgman.Config(**json.loads((tmp_path / "é run" / "config.json").read_text())) == trainer.config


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


@pytest.mark.parametrize(("version", "label"), [(1, None), (2, 7)])
def test_a_stored_checkpoint_opens_whole_and_resumes(tmp_path, version, label):
    stored = ROOT / "tests" / "stored" / f"format-{version}"
    shutil.copy(f"{stored}.safetensors", tmp_path / CHECKPOINT)
    run, wanted = fastgman.load(tmp_path), torch.from_numpy(np.load(f"{stored}-samples.npy"))
    assert_near(run.sample(4, seed=0, label=label).float(), wanted.float(), 1e-3)
    trainer = fastgman.Trainer(None, None, tmp_path, progress=False)
    assert_equal_states(state_of(trainer), load_file(f"{stored}.safetensors"))
    assert trainer.fit(run.steps + 1).steps == fastgman.load(tmp_path).steps == run.steps + 1


def test_a_stored_run_goes_on_with_a_generator_that_a_new_run_would_refuse(tmp_path):
    """Release 0.2.0 took modules that carry a tensor in a plain attribute."""

    class Drifting(torch.nn.Linear):
        def __init__(self, rate):
            super().__init__(8, 256)
            self.rate, self.shift = rate, torch.zeros(())

        def forward(self, latents):
            self.shift = self.shift + self.rate
            return (super().forward(latents) + self.shift).tanh().view(-1, 1, 16, 16)

    def trainer(rate):
        config = small_spec().config
        return fastgman.Trainer(noise_images(), config, tmp_path, generator=Drifting(rate), progress=False)

    with pytest.raises(fastgman.SettingError, match="register_buffer"):
        trainer(0.01)
    trainer(0).fit(1)
    with pytest.warns(RuntimeWarning, match="not resume exactly"):
        assert trainer(0.01).steps == 1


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
        (lambda: file.write_bytes(whole.replace(b'slope\\": 0.2', b'slope\\": 0.3')), "checksum"),
        (lambda: write_checkpoint(Checkpoint(small_spec(width=32), "", state), file), "do not fit its config"),
    ]
    for spoil, message in faults:
        spoil()
        for open_run in (fastgman.load, small_trainer):
            with pytest.raises(RunError, match=message):
                open_run(tmp_path)
    with pytest.raises(RunError, match="no run at"):
        fastgman.load(tmp_path / "missing")
