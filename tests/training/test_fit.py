"""The loop of `fit`: callbacks, stopping, scoring, warnings, and writing beside the steps."""

import errno
import json
import os
import signal
import threading
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import fastgman
from fastgman import Config, RunError, SettingError, Trainer
from fastgman.runs import metrics as metrics_module
from fastgman.runs.curves import Curves
from fastgman.training import health, recorder
from tests.support.common import SMALL, assert_equal_states, noise_images, small_trainer, state_of
from tests.support.runs import after_step, metrics


class Scorer:
    """It notes the step that was on the disk when it was called."""

    def __init__(self, folder, fails=False):
        self.folder, self.fails, self.saved = folder, fails, []

    def identity(self, run):
        return "mine"

    def score(self, run):
        self.saved.append(fastgman.load(self.folder).steps)
        if self.fails:
            raise SystemExit
        return {"distance": 1 / run.steps}


def scored_steps(folder):
    return [json.loads(line)["step"] for line in (folder / "evaluations.jsonl").read_text().splitlines()]


@pytest.fixture
def _ctrl_c_raises():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background shell ignores the signal
    yield
    signal.signal(signal.SIGINT, before)


def test_a_callback_gets_its_steps_stats_and_may_sample_and_save(tmp_path):
    seen = {}

    def callback(trainer, stats):
        trainer.sample(2)
        trainer.save()
        seen[trainer.steps] = (fastgman.load(tmp_path).steps, pytest.approx(stats.aggregate.item(), abs=1e-8))
        return 17  # as file.write does

    trainer = small_trainer(tmp_path).fit(1).fit(7, callback=callback, callback_every=3)
    assert seen == {step: (step, metrics(tmp_path)[step - 1]["aggregate"]) for step in (3, 6)}
    assert_equal_states(state_of(trainer), state_of(small_trainer().fit(7)))


@pytest.mark.parametrize("truth", [bool, torch.tensor])
def test_true_from_a_callback_stops_the_run_which_is_saved_and_scored(tmp_path, truth):
    options = {"callback": lambda trainer, _: truth(trainer.steps == 4), "callback_every": 2}
    trainer = small_trainer(tmp_path).fit(99, evaluate_every=50, evaluator=Scorer(tmp_path), **options)
    assert [trainer.steps] == [fastgman.load(tmp_path).steps] == scored_steps(tmp_path) == [4]


def test_a_callback_that_is_an_empty_history_is_called():
    class History(list):
        def __call__(self, trainer, stats):
            self.append(trainer.steps)

    small_trainer().fit(2, callback=(history := History()), callback_every=1)
    assert history == [1, 2]


def test_an_error_in_a_callback_loses_no_steps(tmp_path):
    with pytest.raises(ZeroDivisionError):
        small_trainer(tmp_path).fit(99, callback=lambda *_: 1 / 0, callback_every=3)
    assert fastgman.load(tmp_path).steps == 3


@pytest.mark.parametrize("options", [{"callback": 5}, {"callback": print, "callback_every": 0}])
def test_a_bad_callback_is_refused(options):
    with pytest.raises(SettingError, match="callback"):
        small_trainer().fit(1, **options)


def test_a_metrics_name_is_no_evaluator(tmp_path):
    with pytest.raises(SettingError, match="evaluator must be"):
        small_trainer(tmp_path).fit(1, evaluate_every=1, evaluator="inception")


@pytest.mark.parametrize(("name", "message"), [("lr", "schedule"), ("rate", "no attribute"), ("steps", "setter")])
def test_assigning_to_a_trainer_raises(name, message):
    with pytest.raises(AttributeError, match=message):
        setattr(small_trainer(), name, 1)


def test_a_step_is_saved_before_it_is_scored_and_a_run_that_dies_in_between_gets_the_score(tmp_path, capsys):
    with pytest.raises(SystemExit):
        small_trainer(tmp_path).fit(5, evaluate_every=2, evaluator=Scorer(tmp_path, fails=True))
    scorer = Scorer(tmp_path)
    Trainer(noise_images(), None, tmp_path).fit(5, evaluate_every=2, evaluator=scorer)
    assert scorer.saved == scored_steps(tmp_path) == [2, 4, 5]
    assert "distance=0.2" in capsys.readouterr().err.split("\r")[-1]


def test_scores_may_be_tensors_or_numpys_and_a_nan_is_never_the_best(tmp_path):
    distances = iter([np.float32("nan"), torch.tensor(2.0), np.int64(1), torch.nan, 3])
    scorer = SimpleNamespace(identity=lambda run: "mine", score=lambda run: {"distance": next(distances)})
    small_trainer(tmp_path).fit(5, evaluate_every=1, evaluator=scorer)
    assert fastgman.load(tmp_path / "best.safetensors").steps == 3


@pytest.mark.parametrize("scores", [0.5, {}, {"distance": "far"}, {"distance": 1, "seconds": 2}])
def test_scores_of_another_form_are_refused(tmp_path, scores):
    scorer = SimpleNamespace(identity=lambda run: "mine", score=lambda run: scores)
    with pytest.raises(SettingError, match="numbers by name"):
        small_trainer(tmp_path).fit(1, evaluate_every=1, evaluator=scorer)


@pytest.mark.usefixtures("_ctrl_c_raises")
def test_a_signal_does_not_wait_for_a_score(tmp_path):
    trainer, scorer = small_trainer(tmp_path), Scorer(tmp_path)
    after_step(trainer, 2, lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        trainer.fit(5, evaluate_every=2, evaluator=scorer)
    assert (fastgman.load(tmp_path).steps, scorer.saved) == (2, [])


def before_the_generators_update(trainer, action):
    backward = trainer._backend._generator.backward
    trainer._backend._generator.backward = lambda *args: (action(), backward(*args))[1]


@pytest.mark.usefixtures("_ctrl_c_raises")
def test_ctrl_c_inside_step_lets_the_step_finish(tmp_path):
    trainer = small_trainer(tmp_path, update="alternating")
    before_the_generators_update(trainer, lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        trainer.step()
    trainer.save()
    assert_equal_states(fastgman.load(tmp_path).state, state_of(small_trainer(update="alternating").fit(1)))


def test_half_a_step_is_not_saved(tmp_path):
    trainer = small_trainer(tmp_path, update="alternating", backend="torch")
    before_the_generators_update(trainer, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        trainer.step()
    with pytest.raises(RunError, match="cut step 1 short"):
        trainer.save()


class Narrow(nn.Module):
    """Its samples differ by their class, and by `spread` times their latent."""

    def __init__(self, spread):
        super().__init__()
        self.spread, self.linear = spread, nn.Linear(8, 256)

    def forward(self, latents, labels=None):
        shade = 0 if labels is None else 2 * labels[:, None] - 1
        return (self.linear(self.spread * latents) + shade).tanh().view(-1, 1, 16, 16)


@pytest.mark.filterwarnings("ignore:.*reach")
@pytest.mark.parametrize(("spread", "conditional", "saves"), [(0.01, 0, 0), (0.01, 1, 1), (1, 0, 1), (1, 1, 0)])
def test_a_collapse_is_reported_once_and_not_at_the_start(tmp_path, monkeypatch, spread, conditional, saves):
    monkeypatch.setattr(health, "_FIRST_LOOK", 3)
    monkeypatch.setattr(health, "_BETWEEN_LOOKS", 1)
    config, generator = Config(**SMALL, conditional=bool(conditional)), Narrow(spread)
    options = {"generator": generator, "labels": torch.arange(37) % 2 if conditional else None, "progress": False}
    trainer = Trainer(noise_images(), config, tmp_path if saves else None, **options)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        trainer.fit(5, save_seconds=0)
    assert ["collapsed: at step 3" in str(each.message) for each in said] == [True] * (spread < 1)
    stepped = Trainer(noise_images(), config, **options)
    for _ in range(5):
        stepped.step()
    assert_equal_states(state_of(trainer), state_of(stepped))


@pytest.fixture
def _as_on_a_gpu(monkeypatch):
    """Each pause works on the one before, and the files are written in the background."""
    monkeypatch.setattr(recorder, "end_of_queue", lambda device: SimpleNamespace(synchronize=lambda: None))
    monkeypatch.setattr(recorder, "_QUICK_STRETCH", 1)
    monkeypatch.setattr(Curves, "panels", lambda _: [])  # The other process would really draw them.


def test_writing_in_the_background_gives_the_same_files(tmp_path, request, monkeypatch):
    def files(name):
        small_trainer(tmp_path / name).fit(9, keep_every=4)
        paths = (path for path in (tmp_path / name).rglob("*.*") if path.name != "curves.png")
        return {path.name: path.read_bytes() if path.suffix != ".safetensors" else path for path in paths}

    plain, threads, writers, fsync = files("plain"), set(threading.enumerate()), set(), os.fsync
    request.getfixturevalue("_as_on_a_gpu")
    monkeypatch.setattr(os, "fsync", lambda file: (writers.add(threading.current_thread()), fsync(file)))
    monkeypatch.setattr(metrics_module, "json", None)  # Only another process can now encode the metrics,
    monkeypatch.setattr(metrics_module.Metrics, "rewind", lambda *_: None)  # and a new run has none to read.
    quick = files("quick")
    assert writers - threads
    assert set(threading.enumerate()) <= threads
    assert quick.keys() == plain.keys()
    for name in plain:
        if name.endswith(".safetensors"):
            assert_equal_states(fastgman.load(quick[name]).state, fastgman.load(plain[name]).state)
        else:
            assert quick[name] == plain[name], name


@pytest.mark.usefixtures("_as_on_a_gpu")
def test_a_full_disk_in_the_background_stops_the_run_and_loses_nothing(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    trainer = small_trainer(tmp_path)
    with monkeypatch.context() as patch:
        after_step(trainer, 2, lambda: patch.setattr(os, "fsync", full))
        with pytest.raises(RunError, match="No space left"):
            trainer.fit(10**4, keep_every=3)
    assert trainer.steps < 20
    trainer.save()
    assert [row["step"] for row in metrics(tmp_path)] == list(range(1, fastgman.load(tmp_path).steps + 1))
    assert fastgman.load(tmp_path).steps == trainer.steps


@pytest.mark.usefixtures("_as_on_a_gpu")
def test_a_divergence_that_is_seen_late_keeps_the_checkpoint_before_it(tmp_path):
    trainer = small_trainer(tmp_path, precision="fp32")
    after_step(trainer, 3, lambda: trainer._backend._tensors()["generator.conv0.weight"].fill_(torch.nan))
    with pytest.raises(RunError, match=r"diverged at step 4.*step 2 is kept"):
        trainer.fit(99, keep_every=2)
    assert (fastgman.load(tmp_path).steps, len(metrics(tmp_path))) == (2, 3)
