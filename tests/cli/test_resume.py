"""`fastgman resume` needs nothing retyped."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import fastgman
from fastgman.cli import main
from fastgman.runs.recipe import data_of
from tests.support.common import ROOT, assert_equal_states, noise_images, small_trainer
from tests.support.runs import metrics

TINY = "--width 16 --batch-size 2 --discriminators 2 --lr 1e-3 --no-progress"


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def command(line):
    return main(line.split())


@pytest.mark.filterwarnings("ignore:skipped")
def test_it_reads_the_data_as_before_from_any_directory_and_keeps_the_options(monkeypatch):
    Path("scans").mkdir()
    for index, image in enumerate(noise_images(5).numpy()):
        Image.fromarray(image[0].astype("u2") * 16).save(f"scans/{index}.png")
    Path("scans/bad.png").write_text("not a picture")
    train = f"train scans {TINY} --skip-bad --channels 3 --value-range 0 4095 --keep-every 2 --backend reference"
    assert command(f"{train} --steps 3 --out parts") == command(f"{train} --steps 6 --out whole") == 0
    monkeypatch.chdir("whole")
    assert command("resume ../parts --steps 6") == 0
    assert_equal_states(fastgman.load("../parts").state, fastgman.load(".").state)
    assert len(list(Path("../parts/checkpoints").iterdir())) == 3
    assert data_of(fastgman.load("../parts/checkpoints/step-0000002.safetensors")).images(None).shape[:2] == (5, 3)


def test_it_goes_to_the_steps_that_were_asked_for_and_finds_moved_data(capsys):
    np.save("set.npy", noise_images())
    small_trainer("run", data="set.npy").fit(5, callback=lambda *_: True, callback_every=2)
    Path("set.npy").rename("moved.npy")
    assert command("resume run") == 1
    assert "set.npy, which is no longer there; give the data (--data)" in capsys.readouterr().err
    assert command("resume run --data moved.npy") == 0
    assert fastgman.load("run").steps == 5
    assert command("resume run --steps 6") == 0


@pytest.mark.filterwarnings("ignore:the classifier")
def test_it_scores_with_the_same_evaluator():
    for name, seed in (("train", 0), ("held-out", 1)):
        np.savez(name, images=noise_images(40, seed=seed), labels=np.arange(40) % 2)
    evaluator = fastgman.Evaluator("held-out.npz", count=20, seed=3)
    small_trainer("run", data="train.npz").fit(2, evaluate_every=2, evaluator=evaluator)
    assert command("resume run --steps 4") == 0
    first, second = map(json.loads, Path("run/evaluations.jsonl").read_text().splitlines())
    assert (second["step"], second["scorer"]) == (4, first["scorer"])


def test_a_folder_from_before_it_existed_needs_its_data_once(capsys):
    Path("old").mkdir()
    shutil.copy(ROOT / "tests/stored/format-1.safetensors", "old/checkpoint.safetensors")
    each = [0.5] * fastgman.load("old").config.discriminators
    row = {"values": each, "losses": each, "aggregate": 1, "lam": 0, "weights": each, "signal": 0.5, "penalties": each}
    Path("old/metrics.jsonl").write_text("".join(json.dumps({"step": step, **row}) + "\n" for step in range(1, 204)))
    np.save("other.npy", noise_images())
    faults = {"--steps 201": "--data", "--data demo": "--steps", "--data other.npy --steps 201": "CHANGELOG.md"}
    for flags, missing in faults.items():
        assert command(f"resume old {flags}") == 1
        assert missing in capsys.readouterr().err
    assert command("resume old --data demo --steps 201") == command("resume old --steps 202") == 0
    rows = metrics(Path("old"))
    assert [(row["step"], "accuracy" in row) for row in rows] == [(step, step > 200) for step in range(1, 203)]


@pytest.mark.parametrize("start", [TINY, "--init-from first"])
def test_a_run_that_stopped_before_its_first_save_keeps_its_settings_and_its_first_weights(start):
    np.save("set.npy", noise_images())
    small_trainer("first").fit(1)
    for name, steps in (("stopped", 0), ("whole", 2)):
        assert command(f"train set.npy {start} --out {name} --steps {steps}") == 0
    shutil.rmtree("first")
    assert command("resume stopped --steps 2") == 0
    assert_equal_states(fastgman.load("stopped").state, fastgman.load("whole").state)


def test_a_damaged_checkpoint_is_refused_with_the_latest_kept_one(capsys):
    small_trainer("run").fit(2, keep_every=1)
    Path("run/checkpoint.safetensors").write_bytes(b"")
    assert command("resume run") == 1
    assert "copy run/checkpoints/step-0000002.safetensors" in capsys.readouterr().err


def test_own_networks_are_left_to_python(capsys):
    trainer = small_trainer()
    fastgman.Trainer(noise_images(), trainer.config, "run", generator=trainer.generator(), progress=False).fit(1)
    assert command("resume run") == 1
    assert "own generator" in capsys.readouterr().err
