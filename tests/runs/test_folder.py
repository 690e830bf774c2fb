"""The run folder: what it holds, and that nothing in it is lost."""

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

import pytest
from safetensors.torch import load_file

import fastgman
from fastgman import RunError
from fastgman.utils.run_files import CHECKPOINT
from tests.support.common import (
    ROOT,
    assert_equal_states,
    noise_images,
    small_trainer,
    state_of,
)
from tests.support.runs import after_step, contents, metrics


def test_without_a_folder_nothing_is_written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    small_trainer().fit(2)
    assert not list(tmp_path.iterdir())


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
