import dataclasses
import io
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import fastgman
from fastgman.cli import main
from fastgman.cli.parser import build_parser
from fastgman.cli.settings import config_of, find_data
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
        ("train --lam big", "lam must be a finite number that float32 holds, or 'learned'; got 'big'"),
        ("train --lr -1", "lr must be a number > 0"),
        ("train --mirror maybe", "mirror must be"),
        ("train --schedule lr", "NAME=STEP:VALUE"),
        ("resume nowhere", "no run at nowhere"),
        ("train --init-from nowhere", "no run at nowhere"),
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


@pytest.mark.parametrize(
    ("flags", "settings"),
    [
        ("--lam -1e-1", {"lam": -0.1}),
        ("--mirror", {"mirror": True}),
        ("--mirror false", {}),
        ("--image-size 64 128", {"image_size": (64, 128)}),
        ("--image-size 48", {"image_size": 48}),
        ("--augment cutout translation", {"augment": ("translation", "cutout")}),
        ("--preset gman-1", {"lam": 1}),
        ("--schedule lr=0:3e-3,1e4:0 lam=5:-1", {"schedule": {"lr": [(0, 3e-3), (10_000, 0)], "lam": [(5, -1)]}}),
    ],
)
@pytest.mark.parametrize("data", [[], ["cats"], ["mnist"]])
def test_data_may_follow_any_flag(flags, settings, data):
    Path("cats").mkdir()
    args = build_parser().parse_args(["train", *flags.split(), *data])
    find_data(args)
    assert (config_of(args), args.data) == (fastgman.Config(**settings), data[0] if data else None)


def test_help_shows_one_value_for_a_scalar_in_any_encoding(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "cp1252"))
    with pytest.raises(SystemExit, match="0"):
        main(["train", "--help"])
    sys.stdout.flush()
    text = " ".join(sys.stdout.buffer.getvalue().decode("cp1252").split())
    assert "--lam VALUE lambda of the soft mean" in text
    assert sys.stdout.errors == "strict"


@pytest.mark.parametrize(
    ("count", "channels", "flags", "suggests"),
    [(2000, 3, [], True), (300, 1, [], True), (2000, 1, [], False), (300, 3, ["--width", "16"], False)],
)
def test_photos_is_suggested_for_colour_or_few_images_if_nothing_was_chosen(
    capsys, monkeypatch, count, channels, flags, suggests
):
    monkeypatch.setattr(fastgman.Trainer, "fit", lambda *_, **__: None)
    np.save("set.npy", noise_images(count, channels))
    assert main(["train", "set.npy", *flags]) == 0
    assert ("--preset photos" in capsys.readouterr().err) == suggests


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
