"""Checkpoints and the run folder."""

import errno
import fcntl
import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import threading
import warnings
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import fastgman
from fastgman import RunError
from fastgman.data import feeds
from fastgman.runs.checkpoint import Checkpoint, write_checkpoint
from tests.support.common import (
    DEVICE,
    ROOT,
    assert_equal_states,
    assert_near,
    assert_same_changes,
    noise_images,
    small_spec,
    small_trainer,
    state_of,
)
from tests.support.replay import recorded_graphs
from tests.support.runs import after_step, contents, metrics

CHECKPOINT = "checkpoint.safetensors"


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


def test_another_run_is_refused_with_what_differs(tmp_path):
    small_trainer(tmp_path).fit(2)
    before = contents(tmp_path)
    with pytest.raises(RunError, match=r"lr is 0\.003 there and 0\.5 here.*fastgman resume"):
        small_trainer(tmp_path, lr=0.5)
    with pytest.raises(RunError, match="other data"):
        small_trainer(tmp_path, data=noise_images(seed=1))
    with pytest.raises(RunError, match=r"1×16×16 there and 3×16×16 here.*--channels 1"):
        small_trainer(tmp_path, data=noise_images(channels=3))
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


def test_a_checkpoint_that_is_touched_or_restored_is_still_this_runs(tmp_path):
    def restore():
        shutil.copy(tmp_path / CHECKPOINT, tmp_path / "backup")
        (tmp_path / "backup").replace(tmp_path / CHECKPOINT)

    trainer = small_trainer(tmp_path)
    after_step(trainer, 1, restore)
    trainer.fit(2)
    assert fastgman.load(tmp_path).steps == 2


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


def test_a_finished_run_draws_its_pictures_again_only_if_they_are_not_its_last_steps(tmp_path):
    small_trainer(tmp_path).fit(2, save_seconds=0)
    (tmp_path / "curves.png").write_text("as drawn")
    small_trainer(tmp_path).fit(2)
    assert (tmp_path / "curves.png").read_text() == "as drawn"
    shutil.copy(tmp_path / "samples/step-0000001.png", tmp_path / "samples.png")
    small_trainer(tmp_path).fit(2)
    assert (tmp_path / "samples.png").read_bytes() == (tmp_path / "samples/step-0000002.png").read_bytes()


def test_a_full_disk_leaves_the_last_checkpoint(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    trainer = small_trainer(tmp_path).fit(2)
    before = contents(tmp_path)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(RunError, match="No space left"):
        trainer.fit(4)
    assert contents(tmp_path).keys() == before.keys()
    assert (tmp_path / CHECKPOINT).read_bytes() == before[tmp_path / CHECKPOINT]
    monkeypatch.undo()
    trainer.save()
    assert fastgman.load(tmp_path).steps == len(metrics(tmp_path)) == 4


@pytest.mark.parametrize(
    ("weight", "after", "message"),
    [
        ("generator.conv0.weight", 3, "step 4: NaN or infinity in the generator's samples"),
        ("discriminators.1.conv0.weight", 3, "step 4: NaN or infinity in the value of discriminator 1\\."),
        ("discriminators.2.head.bias", 9, "step 9: NaN or infinity in the state of discriminator 2"),
    ],
)
def test_divergence_names_the_network_and_the_step_and_never_replaces_the_checkpoint(tmp_path, weight, after, message):
    trainer = small_trainer(tmp_path, precision="fp32").fit(2)
    before = (tmp_path / CHECKPOINT).read_bytes()
    after_step(trainer, after, lambda: trainer._backend._tensors()[weight].fill_(torch.nan))
    for attempt in (lambda: trainer.fit(9), trainer.save):
        with pytest.raises(RunError, match=f"{message}.*step 2 is kept"):
            attempt()
    assert (tmp_path / CHECKPOINT).read_bytes() == before
    assert [row["step"] for row in metrics(tmp_path)] == list(range(1, after + 1))


def test_a_disk_that_fills_up_in_the_middle_of_the_metrics_loses_none(tmp_path):
    trainer, limits = small_trainer(tmp_path).fit(2), resource.getrlimit(resource.RLIMIT_FSIZE)
    for _ in range(5):
        trainer.step()
    resource.setrlimit(resource.RLIMIT_FSIZE, ((tmp_path / "metrics.jsonl").stat().st_size + 500, limits[1]))
    try:
        with pytest.raises(RunError, match=r"metrics\.jsonl cannot be written"):
            trainer.save()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    trainer.save()
    small_trainer(tmp_path).fit(9)
    assert [row["step"] for row in metrics(tmp_path)] == list(range(1, 10))


def test_a_run_stays_in_its_folder_and_naming_its_size_changes_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trainer = small_trainer("run").fit(1)
    monkeypatch.chdir("run")
    trainer.fit(2)
    assert small_trainer(tmp_path / "run", image_size=16).steps == 2


def test_a_start_that_diverged_does_not_block_the_folder(tmp_path):
    with pytest.raises(RunError, match="diverged"):
        small_trainer(tmp_path, objective="kl", lr=1e6).fit(20)
    assert small_trainer(tmp_path).fit(2).steps == len(metrics(tmp_path)) == 2


def test_saturation_is_reported_once_with_advice():
    trainer = small_trainer(lr=1e-9)
    after_step(
        trainer,
        5,
        lambda: [
            t.fill_(-30)
            for name, t in trainer._backend._tensors().items()
            if name.startswith("disc") and "head.bias" in name
        ],
    )
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        trainer.fit(204)
    with pytest.warns(RuntimeWarning, match="saturated since step 6.*nonsaturating") as caught:
        trainer.fit(230)
    assert len(caught) == 1


@pytest.mark.parametrize("settings", [{"batch_size": 10**9}, {"latent_dim": 10**13}])
def test_out_of_memory_says_what_to_lower(settings):
    with pytest.raises(RunError, match=r"out of memory; lower batch_size .* width \(16\)"):
        small_trainer(**settings).step()


def test_the_folder_holds_versions_metrics_and_a_plot(tmp_path):
    trainer = small_trainer(tmp_path).fit(2)
    stats = trainer.step()
    wanted = {name: field.tolist() for name, field in stats._asdict().items()}
    stats.values.zero_()  # the caller's copy is the caller's
    trainer.save()
    rows = metrics(tmp_path)
    assert [row["step"] for row in rows] == [1, 2, 3]
    assert all(rows[2][name] == pytest.approx(value, abs=1e-8) for name, value in wanted.items())
    assert json.loads((tmp_path / "versions.json").read_text())["fastgman"] == fastgman.__version__
    assert (tmp_path / "curves.png").exists()
    assert fastgman.load(tmp_path).steps == 3


def test_tensorboard_gets_the_metrics(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    threads = set(threading.enumerate())
    trainer = fastgman.Trainer(noise_images(), small_trainer().config, tmp_path, progress=False, tensorboard=True).fit(
        1
    )
    stats = trainer.step()
    trainer.save()
    last = events.EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("values/2")[-1]
    assert (last.step, last.value) == (2, stats.values[2].item())
    assert set(threading.enumerate()) <= threads


def test_kept_checkpoints_outlast_later_ones(tmp_path):
    small_trainer(tmp_path).fit(5, keep_every=2)
    assert [fastgman.load(path).steps for path in sorted((tmp_path / "checkpoints").iterdir())] == [2, 4]
    (tmp_path / CHECKPOINT).write_bytes(b"")
    with pytest.raises(RunError, match=r"damaged.*copy .*step-0000004"):
        small_trainer(tmp_path)


def test_a_folder_with_other_files_under_a_runs_names_is_refused(tmp_path):
    (tmp_path / "config.json").write_text("mine")
    with pytest.raises(RunError, match=r"no checkpoint, yet holds config\.json"):
        small_trainer(tmp_path)


@pytest.mark.parametrize("name", ["config.json", "versions.json", "resume.json", "metrics.jsonl", "evaluations.jsonl"])
def test_a_users_file_beside_a_copied_checkpoint_is_left_alone(tmp_path, name):
    shutil.copy(ROOT / "tests" / "stored" / "format-1.safetensors", tmp_path / CHECKPOINT)
    (tmp_path / name).write_text('{"step": 9000}\n')
    with pytest.raises(RunError, match=f"{name} is not a file that fastgman wrote"):
        fastgman.Trainer(None, None, tmp_path, progress=False).fit(201)
    assert (tmp_path / name).read_text() == '{"step": 9000}\n'


def test_a_file_that_comes_after_the_trainer_is_left_alone(tmp_path):
    trainer = small_trainer(tmp_path)
    (tmp_path / "samples.png").write_text("mine")
    with pytest.raises(RunError, match=r"yet holds samples\.png"):
        trainer.fit(1)


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_disk_without_locks_trains_and_still_keeps_the_first_trainers_checkpoint(tmp_path, monkeypatch, code):
    def refuse(*args):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", refuse)
    late = small_trainer(tmp_path).fit(1)
    after_step(late, 2, lambda: small_trainer(tmp_path).fit(5))
    with pytest.raises(RunError, match="another trainer has saved"):
        late.fit(3)
    assert fastgman.load(tmp_path).steps == 5


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_a_folder_whose_name_is_not_utf_8_opens_again(tmp_path):
    folder = tmp_path / os.fsdecode(b"caf\xe9")
    small_trainer(folder).fit(1)
    assert small_trainer(folder).fit(2).steps == fastgman.load(folder).steps == 2
    with pytest.raises(fastgman.SettingError, match="TensorBoard"):
        fastgman.Trainer(noise_images(), None, folder, tensorboard=True)


@pytest.mark.parametrize("critic_steps", [1, 2])
def test_a_streamed_set_trains_exactly_as_a_resident_one(tmp_path, monkeypatch, critic_steps):
    resident = small_trainer(critic_steps=critic_steps).fit(11)
    monkeypatch.setattr(feeds, "_LONGEST_WINDOW", 3)
    monkeypatch.setattr(
        "fastgman.training.trainer.feed_for", lambda data, config, *rest: feeds.Streamed(data.host, config, *rest)
    )
    with nullcontext() if DEVICE.type == "cuda" else recorded_graphs():
        small_trainer(tmp_path, critic_steps=critic_steps).fit(5)
        streamed = small_trainer(tmp_path, critic_steps=critic_steps).fit(11)
    assert_equal_states(state_of(streamed), state_of(resident))


@pytest.mark.parametrize("stop", ["SIGTERM", "SIGKILL"])
def test_a_killed_run_resumes_to_the_same_state_and_metrics(tmp_path, stop):
    """The signal comes in the middle of the checkpoint of step 3, and SIGKILL also cuts a line of metrics."""
    program = f"""
import os, signal
from tests.support.common import small_trainer
trainer, fsync = small_trainer({str(tmp_path / "killed")!r}), os.fsync
def dying(descriptor):
    if trainer.steps == 3:
        if {stop!r} == "SIGKILL":
            with open({str(tmp_path / "killed" / "metrics.jsonl")!r}, "a") as file:
                file.write('{{"step":4,"val')
        signal.raise_signal(signal.{stop})
    fsync(descriptor)
os.fsync = dying
trainer.fit(99, save_seconds=0)
"""
    assert subprocess.run([sys.executable, "-c", program], cwd=ROOT).returncode == -getattr(signal, stop)
    assert fastgman.load(tmp_path / "killed").steps == (3 if stop == "SIGTERM" else 2)
    for name in ("killed", "unbroken"):
        small_trainer(tmp_path / name).fit(5)
    assert_equal_states(*(load_file(tmp_path / name / CHECKPOINT) for name in ("killed", "unbroken")))
    assert metrics(tmp_path / "killed") == metrics(tmp_path / "unbroken")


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
