"""The sample command's files."""

import os
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw, ImageSequence
from torch import nn

import fastgman
from fastgman import RunError, SettingError
from fastgman.cli import main
from fastgman.data.labels import Labels
from fastgman.data.samples import Samples
from fastgman.runs import pictures, rendering, sample_files
from fastgman.runs.checkpoint import Checkpoint, write_checkpoint
from fastgman.runs.preview import preview
from tests.runs.test_sampling import PETS, random_run
from tests.support.common import noise_images


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path, run = tmp_path_factory.mktemp("run") / "checkpoint.safetensors", random_run()
    write_checkpoint(Checkpoint(run.spec, "", run.state), path)
    return str(path)


@pytest.fixture
def _small_pages(monkeypatch):
    """A page holds 16 images, which are not enlarged."""
    monkeypatch.setattr(sample_files, "_PIXELS_IN_A_GRID", 16 * 16**2)
    monkeypatch.setattr(pictures, "_GRID_WIDTH", 1)


def cell(picture, row, column, scale=1, size=(16, 16)):
    """[C, H, W]. It also checks that each pixel was enlarged to a flat square."""
    height, width = (scale * side for side in size)
    pixels = np.atleast_3d(picture)[row * (height + 2) :, column * (width + 2) :][:height, :width]
    assert np.array_equal(pixels, pixels[::scale, ::scale].repeat(scale, 0).repeat(scale, 1))
    return pixels[::scale, ::scale].transpose(2, 0, 1)


def listing():
    return sorted(name for name in os.listdir() if not name.startswith("."))


@pytest.mark.usefixtures("_small_pages")
def test_an_array_single_files_and_pages_hold_the_same_images(saved):
    wanted = fastgman.load(saved).sample(70, seed=5).numpy()
    for out in ("all.npy", "files", "grid.png"):
        assert main(["sample", saved, "--count", "70", "--seed", "5", "--out", out]) == 0
    assert np.array_equal(np.load("all.npy"), wanted)
    assert np.array_equal([Image.open(path) for path in sorted(Path("files").iterdir())], wanted.transpose(0, 2, 3, 1))
    assert np.array_equal(cell(Image.open("grid-5.png"), 1, 1), wanted[69])


def test_a_grid_enlarges_small_images_by_whole_pixels():
    run = random_run()
    assert run.save_samples("grid.png", seed=1) == [Path("grid.png")]
    assert Image.open("grid.png").size == (8 * 130 - 2,) * 2
    assert np.array_equal(cell(Image.open("grid.png"), 7, 2, scale=8), run.sample(64, seed=1)[58])


@pytest.mark.usefixtures("_small_pages")
def test_another_count_leaves_no_stale_pages_and_deletes_nothing_else():
    run = random_run()
    run.save_samples("a.png", 160)
    run.save_samples("a-77.png", 1)
    Path("a-05.png").write_text("edited")
    others = ["a-05.png", "a-77.png"]
    for count, pages in ((40, ["a-1.png", "a-2.png", "a-3.png"]), (3, ["a.png"]), (17, ["a-1.png", "a-2.png"])):
        assert run.save_samples("a.png", count) == list(map(Path, pages))
        assert listing() == sorted(pages + others)


@pytest.mark.usefixtures("_small_pages")
@pytest.mark.parametrize(
    ("out", "count", "users"),
    [("a.npy", 2, "a.npy"), ("a.png", 2, "a.png"), ("a.png", 40, "a-3.png"), ("a.gif", 2, "a.gif"), (".", 2, "1.png")],
)
def test_a_users_file_is_refused_before_any_sampling(saved, capsys, monkeypatch, out, count, users):
    command = ["sample", saved, "--out", out, "--count", str(count)]
    Path(users).write_text("mine")
    with monkeypatch.context() as patch:
        patch.delattr(rendering.Renderer, "__init__")
        assert main(command) == 1
    assert "--overwrite" in capsys.readouterr().err
    assert (listing(), Path(users).read_text()) == ([users], "mine")
    assert main([*command, "--overwrite"]) == 0
    assert Path(users).read_bytes() != b"mine"
    assert main([*command, "--seed", "1"]) == (out == ".")  # a folder must be empty, whoever filled it


def test_pictures_never_mix_with_other_files_in_a_folder():
    run = random_run()
    run.save_samples("fakes", 5)
    run.save_samples("fakes", 3, overwrite=True)
    Path("fakes/2.png").write_text("edited")
    with pytest.raises(RunError, match="would mix"):
        run.save_samples("fakes", 2, overwrite=True)
    assert sorted(os.listdir("fakes")) == ["0.png", "1.png", "2.png"]


def test_an_interpolation_walks_from_each_sample_to_the_next(saved):
    for out in ("walks.npy", "walks.png"):
        assert main(["sample", saved, "--count", "2", "--interpolate", "9", "--out", out]) == 0
    walks, ends = np.load("walks.npy").astype(float).reshape(2, 9, 3, 16, 16), fastgman.load(saved).sample(3, seed=0)
    assert np.abs(walks[:, [0, -1]] - ends.numpy()[[[0, 1], [1, 2]]]).max() <= 1
    assert np.abs(np.diff(walks, axis=1)).mean() < np.abs(walks[:, 0] - walks[:, -1]).mean() / 3
    assert np.array_equal(cell(Image.open("walks.png"), 1, 4, scale=7), walks[1, 4])


@pytest.mark.parametrize(("channels", "error"), [(1, 0), (3, 8), (4, 8)])
def test_a_gif_plays_the_walks_forth_and_back(channels, error, monkeypatch):
    monkeypatch.setattr(pictures, "_LARGEST_CELL", 32)
    run = random_run((channels, 16, 16))
    run.save_samples("walks.npy", 3, seed=0, between=4)
    run.save_samples("walks.gif", 3, seed=0, between=4)
    last_walk = np.load("walks.npy")[8:].astype(float)
    if channels == 4:
        last_walk = 255 - (255 - last_walk[:, :3]) * last_walk[:, 3:] / 255
    with Image.open("walks.gif") as gif:
        assert gif.info["loop"] == 0
        frames = [cell(frame.convert("RGB"), 1, 0, scale=2) for frame in ImageSequence.Iterator(gif)]
    assert np.abs(frames - last_walk[[0, 1, 2, 3, 2, 1]]).mean() <= error


@pytest.mark.parametrize(
    ("out", "options", "message"),
    [("a.jpg", {}, "must be a .png file"), ("a.gif", {"count": 5000, "between": 500}, "too large for a GIF")],
)
def test_what_cannot_be_written_is_refused(out, options, message):
    with pytest.raises(SettingError, match=message):
        random_run().save_samples(out, **options)
    assert os.listdir() == []


def test_samples_that_are_not_images_go_only_to_an_array():
    own = {"generator": nn.Linear(8, 2), "discriminators": [nn.Linear(2, 1)]}
    points, config = np.random.default_rng(0).normal(size=(20, 2)), fastgman.Config(latent_dim=8, penalty=None)
    run = fastgman.Trainer(points, config, progress=False, **own).snapshot()
    run.save_samples("points.npy", 5, seed=0)
    assert np.array_equal(np.load("points.npy"), run.sample(5, seed=0))
    with pytest.raises(SettingError, match="not images"):
        run.save_samples("points.png")


def without_captions(picture, height, width):
    return np.atleast_3d(picture)[-height:, -width:]


def test_a_conditional_grid_has_a_named_row_for_each_class_over_all_its_pages(monkeypatch):
    monkeypatch.setattr(sample_files, "_PIXELS_IN_A_GRID", 20 * 16 * 24 * 4**2)
    run, drawn = random_run((1, 16, 24), PETS), []
    monkeypatch.setattr(ImageDraw.ImageDraw, "text", lambda draw, place, text, *_, **__: drawn.append(text))
    _, last = run.save_samples("grid.png", seed=0)
    assert drawn == list(PETS)
    row = without_captions(Image.open(last), 64, 10 * 98 - 2)
    assert np.array_equal(cell(row, 0, 9, 4, (16, 24)), run.sample(30, 0, label="emu")[29])


def test_any_names_become_short_captions_that_differ():
    names = ["Кошка $x^2$", "two\nlines", "猫", "犬", "", "a\udcffb", "x" * 500 + "1", "x" * 500 + "2"]
    captions = pictures.class_captions(names, range(8))
    assert captions[:6] == ["Кошка $x^2$", "two lines", "? (class 2)", "? (class 3)", " (class 4)", "a?b (class 5)"]
    assert len(set(captions)) == 8
    assert pictures.captioned([Image.new("L", (1, 200))], rows=captions).width < 300


@pytest.mark.parametrize(("classes", "rows", "last"), [(0, 10, None), (3, 9, 2), (1000, 32, 968)])
def test_the_run_folders_picture_has_real_images_of_the_same_class_beside_the_samples(classes, rows, last):
    names, count = tuple(map(str, range(classes))), max(15 * classes, 50)
    images, labels = noise_images(count), Labels(torch.arange(count) % classes, names) if classes else None
    run = random_run((1, 16, 16), names)
    picture = without_captions(preview(run, Samples(images, labels)), rows * 98 - 2, 15 * 98 + 12)
    assert np.array_equal(cell(picture, rows - 1, 9, 6), run.sample(10 * rows, 0, label=last)[-1])
    real = torch.from_numpy(cell(picture[:, 10 * 98 + 14 :], rows - 1, 4, 6).copy())
    (index,) = (images == real).flatten(1).all(1).nonzero()
    assert not classes or labels.indices[index] == last


@pytest.mark.parametrize(("classes", "flag", "position"), [(PETS, "dog", 1), (PETS, "2", 2), (("1", "2", "3"), "2", 1)])
def test_the_label_flag_takes_a_name_or_a_number(classes, flag, position):
    run = random_run(classes=classes)
    write_checkpoint(Checkpoint(run.spec, "", run.state), Path("run.safetensors"))
    assert main(["sample", "run.safetensors", "--label", flag, "--out", "a.npy"]) == 0
    assert np.array_equal(np.load("a.npy"), run.sample(64, 0, label=classes[position]))
