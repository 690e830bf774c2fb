import json
import math

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import fastgman
from fastgman import Config, Trainer, diagnose
from fastgman.cli import main
from tests.support.common import noise_images, small_trainer


def linear(*rows):
    layer = nn.Linear(2, len(rows), bias=False)
    layer.weight.data = torch.tensor(rows, dtype=torch.float32)
    return layer


def by_hand(*directions, **settings):
    """The fakes are the latents, and each discriminator's logit is their product with its direction."""
    config = Config(latent_dim=2, penalty=None, **settings)
    networks = {"generator": linear((1, 0), (0, 1)), "discriminators": [linear(each) for each in directions]}
    return Trainer(torch.ones(3, 2), config, **networks, progress=False)


def test_a_case_worked_by_hand():
    """Under the plain mean of Wasserstein losses the gradients add up to (1 + 0 + 3, 0 + 2 + 3)."""
    found = diagnose(by_hand((1, 0), (0, 2), (3, 3), objective="wasserstein", lam=0), count=2000)
    half = math.sqrt(0.5)
    wanted = np.array([[1, 0, half], [0, 1, half], [half, half, 1]])
    assert found.cosines == pytest.approx(wanted, abs=1e-6)
    assert found.correlations == pytest.approx(wanted, abs=0.06)
    assert found.gradient_norms == pytest.approx([1, 2, 3 / half])
    assert found.real_logits == pytest.approx([1, 2, 6])
    assert found.shares == pytest.approx(np.array([4, 10, 27]) / 41)
    assert "Discriminator 2 gives the most, 66%" in str(found)


def test_under_max_the_strongest_discriminator_drives_alone():
    assert diagnose(by_hand((1, 0), (1, 1), (-1, 0), aggregate="max"), count=200).shares == pytest.approx([0, 1, 0])


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_traced_discriminator_is_diagnosed():
    traced = torch.jit.trace(linear((3, 4)), torch.ones(1, 2))
    config = Config(latent_dim=2, penalty=None)
    trainer = Trainer(torch.ones(3, 2), config, generator=linear((1, 0), (0, 1)), discriminators=[traced])
    assert diagnose(trainer, count=5).gradient_norms == pytest.approx([5])


def test_undefined_figures_are_null():
    found = diagnose(by_hand((0, 0)), count=5)
    assert json.loads(found.as_json())["cosines"] == [[None]]
    assert "No gradient reaches the generator" in str(found)


def test_a_conditional_run_is_diagnosed_with_its_data_or_without(tmp_path):
    labels = ["cat", "dog"] * 4
    np.save(data := tmp_path / "data.npy", noise_images(8))
    trainer = Trainer(data, Config(conditional=True, width=16), tmp_path / "run", labels=labels, progress=False).fit(1)
    with pytest.warns(UserWarning, match="shares .* left out: .* bring no labels"):
        without = diagnose(tmp_path / "run", count=20)
    given = diagnose(trainer, count=20)
    assert diagnose(tmp_path / "run", labels=labels, count=20).shares == pytest.approx(given.shares)
    assert (without.shares, without.cosines.shape) == (None, (5, 5))
    assert "give the run's data" in str(without)
    assert given.shares.sum() == pytest.approx(1)


def test_the_command_finds_the_runs_data_and_plots(tmp_path, capsys):
    np.save(data := tmp_path / "data.npy", noise_images())
    small_trainer(run := tmp_path / "run", data=data).fit(1)
    assert main(["diagnose", str(run), "--count", "20", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["shares"] == pytest.approx(fastgman.diagnose(run, data, count=20).shares)
    with Image.open(run / "diagnosis.png") as plot:
        assert plot.size == (1120, 720)
    assert main(["diagnose", str(run), "--out", str(run / "samples.png")]) == 1
    assert "--overwrite" in capsys.readouterr().err
