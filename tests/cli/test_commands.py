import dataclasses
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import fastgman
from fastgman.cli import main
from tests.support.common import ROOT, noise_images

TINY = ["--width", "16", "--batch-size", "2", "--steps", "2"]


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_train_and_sample_with_no_data_use_the_demo_digits(capsys):
    assert main(["train", *TINY]) == 0
    assert "runs/digits/samples.png" in capsys.readouterr().out
    assert main(["sample", "runs/digits", "--count", "6", "--out", "six.png"]) == 0
    assert Image.open("six.png").size == (3 * 258 - 2, 2 * 258 - 2)
    assert main(["sample", "runs/digits"]) == 0
    assert Image.open(capsys.readouterr().out.split()[-1]).size == (8 * 130 - 2,) * 2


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
