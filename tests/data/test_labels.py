"""Classes, their names, and labels that are not what they should be."""

import os
import shutil
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch.utils.data import Subset, TensorDataset

from fastgman import DataError, SettingError, load_images
from fastgman.data.images import Reading
from fastgman.data.labels import as_labels, label_indices, load_labels
from fastgman.data.samples import Samples, load_samples
from tests.support.common import noise_images

IMAGES = noise_images(4, 1, 16)


def tree(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (16, 16), 99).save(root / name)
    return root


def plain(labels):
    return labels.indices.tolist(), labels.classes


@pytest.mark.parametrize(
    "given",
    [[10, 2, -1, 2], ["10", "2", "-1", "2"], np.array([[10.0], [2], [-1], [2]]), list(torch.tensor([10, 2, -1, 2]))],
)
def test_integer_classes_sort_by_value(given):
    assert plain(as_labels(given)) == ([2, 1, 0, 1], ("-1", "2", "10"))


def test_a_table_gives_its_rows_and_a_dict_is_refused():
    assert plain(as_labels(pd.DataFrame({"label": ["b", "a", "b"]}))) == ([1, 0, 1], ("a", "b"))
    with pytest.raises(DataError, match="not one dict"):
        as_labels({"0.png": 1, "1.png": 0})


def test_a_users_label_is_a_name_a_number_or_a_position():
    assert label_indices(("1", "2", "10"), [10, "2", np.int64(1)]).tolist() == [2, 1, 0]
    assert label_indices(("owl", "cat"), torch.tensor([1, 0])).tolist() == [1, 0]
    assert label_indices(("owl", "cat"), "cat").tolist() == 1
    for classes, label in (
        (("1", "2"), 0),
        (("owl", "cat"), 2),
        (("owl", "cat"), -1),
        (("0", "1"), 0.5),
        (("a", "b"), "c"),
    ):
        with pytest.raises(SettingError, match=f"no class {label!r}; the classes are {classes[0]}, "):
            label_indices(classes, label)


def test_a_datasets_classes_keep_their_names_and_order():
    dataset = TensorDataset(IMAGES, torch.tensor([2, 0, 1, 0]))
    dataset.classes = ["owl", "cat", "dog"]
    assert plain(load_labels(dataset)) == ([2, 0, 1, 0], ("owl", "cat", "dog"))
    assert plain(load_labels(Subset(dataset, [0, 1]))) == ([1, 0], ("owl", "dog"))
    dataset.target_transform = abs
    assert load_labels(dataset).classes == ("0", "1", "2")

    class Hosted(list):
        features = {"image": None, "label": type("ClassLabel", (), {"names": ["no", "maybe"]})}  # noqa: RUF012

    assert load_labels(Hosted({"image": IMAGES[0], "label": label} for label in (1, 0))).classes == ("no", "maybe")


def test_one_hot_targets_are_labels_and_other_targets_are_pointed_out():
    assert load_labels(TensorDataset(IMAGES, torch.eye(2)[[1, 0, 0, 1]])).indices.tolist() == [1, 0, 0, 1]
    for targets in (IMAGES, torch.ones(4, 40)):
        with pytest.warns(UserWarning, match="not one class for each image"):
            assert load_labels(TensorDataset(IMAGES, targets)) is None


def test_malformed_labels_are_refused_and_the_images_still_load(tmp_path):
    faults = [([(IMAGES[0], 0), (IMAGES[1], 1), IMAGES[2]], "image 2 has none")]
    faults.append((list(zip(IMAGES, [0, 1, [1, 2], 0], strict=True)), "item 2 is not one class"))
    faults.append((list(zip(IMAGES, ["a", "", "b", "a"], strict=True)), "image 1 has an empty label"))
    for name, labels in {"nan": [0, 1, np.nan, 1], "0.5": [0, 1, 0.5, 1], r"\[1.0, 1.0\]": np.ones((4, 2))}.items():
        np.savez(path := tmp_path / f"{len(faults)}.npz", images=IMAGES, labels=labels)
        faults.append((path, f"has {name}"))
    np.savez(tmp_path / "short.npz", images=IMAGES, labels=[0, 0, 0])
    faults.append((tmp_path / "short.npz", "4 images and 3 labels"))
    np.savez(tmp_path / "unknown.npz", images=IMAGES, labels=[0, 1, -1, 1], classes=["a", "b"])
    faults.append((tmp_path / "unknown.npz", "image 2 has the label -1"))
    faults.append((tree(tmp_path / "loose", "a/0.png", "b/0.png", "c.png"), r"c\.png is in no class's folder"))
    faults.append((tree(tmp_path / "split", "train/a/0.png", "train/b/0.png", "test/0.png"), r"test/0\.png is in no"))
    for name, text, message in (
        ("cut", '{"labels": [', "cannot be read"),
        ("part", '{"labels": [["0.png", 1]]}', r"1\.png has no"),
    ):
        (tree(tmp_path / name, "0.png", "1.png") / "dataset.json").write_text(text)
        faults.append((tmp_path / name, message))
    for source, message in faults:
        with pytest.raises(DataError, match=f"labels cannot be used.*{message}"):
            load_labels(source)
        assert len(load_images(source)) >= 2


@pytest.mark.parametrize("inner", [("images", "images"), ("train", "test")])
def test_a_class_may_keep_its_images_in_a_subfolder(tmp_path, inner):
    tree(tmp_path, f"cat/{inner[0]}/0.png", f"dog/{inner[1]}/0.png")
    assert plain(load_labels(tmp_path)) == ([0, 1], ("cat", "dog"))


def test_skipped_images_take_their_labels_with_them(tmp_path):
    (tree(tmp_path, "a/0.png", "b/0.png", "c/0.png") / "b" / "0.png").write_bytes(b"")
    for source in (tmp_path, [(IMAGES[0], "a"), ("no image", None), (IMAGES[1], "c")]):
        with pytest.warns(UserWarning, match="skipped 1"):
            assert plain(load_labels(Reading(source, skip_bad=True))) == ([0, 1], ("a", "c"))


@pytest.mark.skipif(sys.platform != "linux", reason="other systems allow no such names")
def test_names_that_are_not_utf8_are_spelled_out(tmp_path, capsys):
    name = os.fsdecode(b"caf\xe9")
    folder = tree(tmp_path / name, f"{name}/{name}.png", "the\u0301/0.png")
    for source in (folder, shutil.make_archive(str(folder), "tar", folder)):
        assert len(load_images(source)) == 2
        assert "caf\\xe9" in capsys.readouterr().err
        assert load_labels(source).classes == ("caf\\xe9", "thé")
    (folder / name / f"{name}.png").write_bytes(b"")
    with pytest.raises(DataError, match=r"caf\\xe9/caf\\xe9\.png"):
        load_images(folder)


def test_data_stay_on_the_host_under_another_default_device():
    with torch.device("meta"):
        flat = load_samples(Reading(IMAGES), (256,), any_numbers=True)
        assert flat.is_cpu
        assert as_labels([0, 1]).indices.is_cpu
        assert label_indices(("a", "b"), "b").is_cpu


def test_the_digest_covers_the_labels():
    labels = (None, as_labels([0, 1, 0, 1]), as_labels([0, 1, 1, 1]))
    assert len({Samples(IMAGES, each).digest for each in labels}) == 3
    with pytest.raises(DataError, match="4 images and 2 labels"):
        Samples(IMAGES, as_labels([0, 1]))
