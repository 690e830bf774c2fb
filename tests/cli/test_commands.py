import dataclasses
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import fastgman
from fastgman.cli import main
from fastgman.runs import sample_files
from tests.support.common import ROOT, assert_near, noise_images, small_trainer

TINY = ["--width", "16", "--batch-size", "2", "--steps", "2"]


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_train_and_sample_with_no_data_use_the_demo_digits(capsys):
    assert main(["train", *TINY]) == 0
    assert "runs/digits/samples.png" in capsys.readouterr().out
    assert main(["sample", "runs/digits", "--count", "6", "--out", "six.png"]) == 0
    assert Image.open("six.png").size == (3 * 34 - 2, 2 * 34 - 2)
    assert main(["sample", "runs/digits"]) == 0
    assert Image.open(capsys.readouterr().out.split()[-1]).size == (8 * 34 - 2,) * 2


def test_flags_make_the_same_config_as_python():
    np.save("noise.npy", noise_images())
    flags = "--preset paper gman-1 --dropout 0.1 0.2 --betas 0 0.9 --lr 1e-4 --ema none --diverse false --split-batch"
    assert main(["train", "noise.npy", *TINY, *flags.split()]) == 0
    settings = {"dropout": (0.1, 0.2), "betas": (0, 0.9), "lr": 1e-4, "ema": None, "diverse": False}
    wanted = fastgman.Config.preset("paper", "gman-1", width=16, batch_size=2, **settings)
    assert fastgman.load("runs/noise").config == wanted


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train --width 20", "width must be a multiple of 16"),
        ("train --lam big", "lam must be a number ≥ 0, or 'learned'; got 'big'"),
        ("train --lr -1", "lr must be a number > 0"),
        ("train --preset gman", "unknown preset 'gman'"),
        ("train --steps -1", "steps must be"),
        ("train --device tpu", "device must be"),
        ("train nowhere", "nowhere: there is no such file"),
        ("sample nowhere", "no run at nowhere"),
        ("export nowhere", "no run at nowhere"),
    ],
)
def test_an_expected_error_is_one_message_and_writes_nothing(capsys, tmp_path, arguments, message):
    assert main(arguments.split()) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not list(tmp_path.iterdir())


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    small_trainer(folder, data=noise_images(channels=3)).fit(3)
    return str(folder)


def test_sample_writes_the_same_images_as_an_array_as_files_and_as_pages(run, monkeypatch, capsys):
    wanted = fastgman.load(run).sample(600, seed=5).numpy()
    monkeypatch.setattr(sample_files, "_PIXELS_IN_A_GRID", 256 * 16**2)
    for out in ("all.npy", "files", "grid.png"):
        assert main(["sample", run, "--count", "600", "--seed", "5", "--out", out]) == 0
    assert np.array_equal(np.load("all.npy"), wanted)
    assert np.array_equal([Image.open(path) for path in sorted(Path("files").iterdir())], wanted.transpose(0, 2, 3, 1))
    assert np.array_equal(np.asarray(Image.open("grid-3.png"))[:16, :16], wanted[512].transpose(1, 2, 0))
    for out, message in (("files", "not empty"), ("a.jpg", "must be a .png file")):
        assert main(["sample", run, "--out", out]) == 1
        assert message in capsys.readouterr().err


def test_an_interpolation_walks_from_each_sample_to_the_next(run):
    assert main(["sample", run, "--count", "2", "--interpolate", "9", "--out", "walks.npy"]) == 0
    walks, ends = (
        np.load("walks.npy").astype(float).reshape(2, 9, -1),
        fastgman.load(run).sample(3, seed=0).flatten(1).numpy(),
    )
    assert np.abs(walks[:, [0, -1]] - ends[[[0, 1], [1, 2]]]).max() <= 1
    assert np.abs(np.diff(walks, axis=1)).mean() < np.abs(walks[:, 0] - walks[:, -1]).mean() / 3
    assert main(["sample", run, "--count", "2", "--interpolate", "9", "--out", "walks.png"]) == 0
    assert Image.open("walks.png").size == (9 * 18 - 2, 2 * 18 - 2)


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("g.pt2", "import torch; y = torch.export.load(path).module()(torch.from_numpy(z)).numpy()"),
        ("g.onnx", "import onnxruntime; y = onnxruntime.InferenceSession(path).run(None, {'latents': z})[0]"),
    ],
    ids=["pt2", "onnx"],
)
def test_an_export_runs_without_fastgman_on_any_number_of_latents(run, tmp_path, name, call):
    assert main(["export", run, "--out", name]) == 0
    latents = np.random.default_rng(0).uniform(-1, 1, (5, 8)).astype("f4")
    np.save("z.npy", latents)
    result = python(
        f"import os, sys, numpy as np; sys.modules['fastgman'] = None; os.chdir({str(tmp_path)!r}); "
        f"path, z = {name!r}, np.load('z.npy'); {call}; np.save('y.npy', y)"
    )
    assert result.returncode == 0, result.stderr
    assert_near(torch.from_numpy(np.load("y.npy")), fastgman.load(run).generator()(torch.from_numpy(latents)), 1e-5)


def test_skipping_bad_files_is_an_option_and_says_what_it_skipped(capsys):
    Path("photos").mkdir()
    Image.new("RGB", (16, 16), "red").save("photos/good.png")
    Path("photos/bad.jpg").write_text("not a picture")
    assert main(["train", "photos", *TINY]) == 1
    assert main(["train", "photos", *TINY, "--skip-bad", "--channels", "1"]) == 0
    assert "fastgman: skipped 1 bad images: bad.jpg" in capsys.readouterr().err
    assert fastgman.load("runs/photos").sample(1).shape == (1, 1, 16, 16)


def python(program):
    return subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)


def test_help_lists_every_setting_without_torch():
    result = python(
        "import runpy, sys; sys.modules['torch'] = None; sys.argv[1:] = ['train', '--help']; "
        "runpy.run_module('fastgman', run_name='__main__')"
    )
    assert result.returncode == 0, result.stderr
    for setting in dataclasses.fields(fastgman.Config):
        assert f"--{setting.name.replace('_', '-')} " in result.stdout


def test_training_works_without_triton(tmp_path):
    train = f"main(['train', '--out', {str(tmp_path)!r}, *{TINY}"
    result = python(
        "import sys; sys.modules['triton'] = None; from fastgman.cli import main; import fastgman.functional; "
        f"assert {train}]) == 0; assert {train}, '--backend', 'triton']) == 1"
    )
    assert result.returncode == 0, result.stderr
    assert "the triton package is not installed" in result.stderr
