"""The studies run from end to end at a toy size, and their measures mean what they say."""

import json
from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest

from bench.studies import paper, photos, several, small_data
from bench.studies.stacked_mnist import ModeCounter, stacked
from bench.workloads import toy
from fastgman import load_images
from fastgman.data.labels import load_labels


@pytest.fixture(scope="module")
def digits(tmp_path_factory):
    path = tmp_path_factory.mktemp("digits") / "digits.npz"
    np.savez(path, images=load_images(None), labels=load_labels(None).indices)
    return str(path)


def results_of(study, tmp_path, *arguments):
    study.main(["--work", str(tmp_path), "--results", str(tmp_path / "study.json"), *arguments])
    return json.loads((tmp_path / "study.json").read_text())


def test_every_variant_of_the_paper_gets_the_same_images():
    configs = paper.variants(True, 100, 128).values()
    assert (len(configs), {config.images_per_step for config in configs}) == (14, {100})
    assert {config.batch_size for config in paper.variants(True, None, 128).values()} == {100}


def test_modes_are_counted():
    images, labels = load_images(None), load_labels(None).indices
    counter = ModeCounter(images, labels, 1000)
    whole, tied = counter.score_images(stacked(images)), counter.score_images(images.expand(-1, 3, -1, -1))
    assert (whole["modes"] > 980, whole["kl"] < 0.15) == (True, True)
    assert (tied["modes"], tied["kl"]) == (10, pytest.approx(np.log(100), abs=0.1))


def test_the_study_of_the_paper(digits, tmp_path, monkeypatch):
    monkeypatch.setattr(paper, "SCORED", 20)
    monkeypatch.setattr(paper, "ENSEMBLES", ("gman-star",))
    results = results_of(paper, tmp_path, "--no-full", "--data", digits, "--steps", "1", "--width", "16")
    assert results["gmam"]["scores"].keys() == {"gan,N=1", "mod-gan,N=1", "gman-star,N=5"}
    assert (tmp_path / "study-lam.png").exists()


def test_the_study_of_several_discriminators(digits, tmp_path, monkeypatch):
    monkeypatch.setattr(several, "COUNTS", (2,))
    monkeypatch.setattr(several, "step_seconds", lambda steps: dict.fromkeys(steps, 0.5))
    results = results_of(several, tmp_path, "--mnist", digits, "--seconds", "1", "--seeds", "1", "--samples", "30")
    assert [(run["steps"], run["scores"][-1]["modes"] <= 30) for run in results["runs"]] == [(2, True)] * 3


def test_the_study_of_small_data(digits, tmp_path, monkeypatch):
    monkeypatch.setattr(small_data, "SCORED", 20)
    monkeypatch.setattr(small_data, "FEW", toy(small_data.FEW))
    runs = results_of(small_data, tmp_path, "--mnist", digits, "--steps", "2")["runs"]
    assert [(run["steps"], "label_agreement" in run) for run in runs] == [(1, True), (2, False), (2, False)]
    assert runs[1]["classifier_distance"] != runs[2]["classifier_distance"]


def test_the_study_of_photos_gives_equal_time_and_resumes(digits, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(photos, "CONTENDERS", {name: toy(config) for name, config in photos.CONTENDERS.items()})
    monkeypatch.setattr(photos, "SMALL_SET", 100)
    few = tmp_path / "few.npz"
    np.savez(few, **{name: array[::25] for name, array in np.load(digits).items()})
    monkeypatch.setattr(photos, "Evaluator", lambda *args, **options: SimpleNamespace(score=lambda run: {"d": 1.5}))
    arguments = "--data", str(few), "--seconds", "0.01", "--seeds", "1"
    runs = results_of(photos, tmp_path, *arguments)["runs"]
    assert [(run["images"], run["contender"]) for run in runs] == list(product((200, 100), photos.CONTENDERS))
    assert all(run["scores"][0]["seconds"] >= 0.01 and run["scores"][0]["step"] > 1 for run in runs)
    assert capsys.readouterr().out.count("1.5 (1.5 to 1.5)") == 10
    monkeypatch.setattr(photos, "Trainer", None)
    assert results_of(photos, tmp_path, *arguments)["runs"] == runs


@pytest.mark.parametrize("step_seconds", [0.0002, 0.3])
def test_a_run_gets_its_seconds_to_within_a_step(step_seconds, monkeypatch):
    trainer = SimpleNamespace(steps=7, fit=lambda steps: setattr(trainer, "steps", steps))
    monkeypatch.setattr(photos, "perf_counter", lambda: trainer.steps * step_seconds)
    assert 10 <= photos.train_for(trainer, 10) <= 10 + 1.01 * step_seconds
