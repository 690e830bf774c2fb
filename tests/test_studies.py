"""The studies run from end to end at a toy size, and their measures mean what they say."""

import json
from dataclasses import replace

import numpy as np
import pytest

from bench.studies import defaults, paper, recipes, several
from bench.studies.stacked_mnist import ModeCounter, stacked
from fastgman import Config, load_images
from fastgman.data.labels import load_labels
from fastgman.models.spec import RunSpec


@pytest.fixture(scope="module")
def digits(tmp_path_factory):
    path = tmp_path_factory.mktemp("digits") / "digits.npz"
    np.savez(path, images=load_images(None), labels=load_labels(None).indices)
    return str(path)


def results_of(study, tmp_path, *arguments):
    study.main(["--no-full", "--work", str(tmp_path), "--results", str(tmp_path / "study.json"), *arguments])
    return json.loads((tmp_path / "study.json").read_text())


def test_the_defaults_are_the_recipe_that_the_study_confirmed():
    ours, chosen = RunSpec(Config(), (1, 32, 32)).config, replace(recipes.TRIAL, **defaults.CHOSEN)
    assert replace(ours, discriminator_lr=ours.lr / 3) == chosen


def test_every_variant_of_the_paper_gets_the_same_images():
    configs = paper.variants(True, 100, 128).values()
    assert (len(configs), {config.images_per_step for config in configs}) == (14, {100})
    assert {config.batch_size for config in paper.variants(True, None, 128).values()} == {100}


def test_the_steps_to_a_goal():
    scores = [{"step": step, "classifier_distance": each} for step, each in ((100, 40), (200, 10), (300, 12))]
    assert [defaults.steps_to(goal, scores) for goal in (50, 20, 5)] == [100, pytest.approx(150), None]


def test_modes_are_counted():
    images, labels = load_images(None), load_labels(None).indices
    counter = ModeCounter(images, labels, 1000)
    whole, tied = counter.score_images(stacked(images)), counter.score_images(images.expand(-1, 3, -1, -1))
    assert (whole["modes"] > 980, whole["kl"] < 0.15) == (True, True)
    assert (tied["modes"], tied["kl"]) == (10, pytest.approx(np.log(100), abs=0.1))


def test_the_study_of_the_defaults(digits, tmp_path, monkeypatch):
    for name, value in {
        "SCORED": 20,
        "_ON_MNIST": [],
        "_ON_BOTH": [{"lr": 1e30}],
        "TRIAL": replace(recipes.TRIAL, width=16),
    }.items():
        monkeypatch.setattr(defaults, name, value)
    monkeypatch.setattr(defaults, "step_seconds", lambda steps: dict.fromkeys(steps, 2.0))
    results = results_of(defaults, tmp_path, "--mnist", digits, "--cifar", digits, "--images", "100")
    assert [run["diverged"] for run in results["cifar"]] == [False] * 6 + [True]
    assert [row["contender"] for row in results["race"]] == ["defaults"] * 3 + ["paper", "tutorial DCGAN"]
    assert results["race"][0]["seconds_trained"] == 2


def test_the_study_of_the_paper(digits, tmp_path, monkeypatch):
    monkeypatch.setattr(paper, "SCORED", 20)
    monkeypatch.setattr(paper, "ENSEMBLES", ("gman-star",))
    results = results_of(paper, tmp_path, "--data", digits, "--steps", "1", "--width", "16")
    assert results["gmam"]["scores"].keys() == {"gan,N=1", "mod-gan,N=1", "gman-star,N=5"}
    assert (tmp_path / "study-lam.png").exists()


def test_the_study_of_several_discriminators(digits, tmp_path, monkeypatch):
    monkeypatch.setattr(several, "COUNTS", (2,))
    monkeypatch.setattr(several, "step_seconds", lambda steps: dict.fromkeys(steps, 0.5))
    results = results_of(several, tmp_path, "--mnist", digits, "--seconds", "1", "--seeds", "1", "--samples", "30")
    assert [(run["steps"], run["scores"][-1]["modes"] <= 30) for run in results["runs"]] == [(2, True)] * 3
