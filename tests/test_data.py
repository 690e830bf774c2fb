import gzip
import struct

import numpy as np
import pytest
import torch

from fastgman import DataError, load_images
from fastgman.data.files import DIGITS
from tests.support.common import noise_images

GREY, COLOUR = noise_images(6, 1, 32), noise_images(6, 3, 32)


def idx(array, code=0x08):
    return struct.pack(f">2xBB{array.ndim}I", code, array.ndim, *array.shape) + array.tobytes()


def write(path, contents):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(gzip.compress(contents) if path.suffix == ".gz" else contents)
    return path


def test_the_demo_digits_are_padded_with_black():
    digits, stored = load_images(None), np.load(DIGITS)
    assert digits.shape == (5000, 1, 32, 32)
    assert np.array_equal(digits[:, 0, 2:30, 2:30], stored["images"])
    assert digits.sum() == stored["images"].sum()
    assert np.bincount(stored["labels"]).tolist() == [500] * 10


@pytest.mark.parametrize(
    "form",
    [
        lambda x: x,
        lambda x: x.numpy(),
        lambda x: x.permute(0, 2, 3, 1).contiguous().numpy(),
        lambda x: np.asfortranarray(x.numpy()).astype(">i2"),
        lambda x: x.flip(0).numpy()[::-1],
        lambda x: x.long(),
        lambda x: x.double(),
        lambda x: x.bfloat16(),
        lambda x: (x / 255).half(),
        lambda x: (x / 255 - 1e-7).requires_grad_(),
        lambda x: x / 127.5 - 1,
    ],
)
@pytest.mark.parametrize("images", [GREY, COLOUR, noise_images(3, 4, 16)], ids=["grey", "rgb", "rgba"])
def test_every_form_of_an_array_gives_the_same_images(images, form):
    given = form(images.clone())
    assert torch.equal(load_images(given), images)
    assert (given == form(images.clone())).all()  # and the caller's array is untouched


def test_booleans_are_black_and_white():
    assert torch.equal(load_images(GREY > 9), (GREY > 9) * 255)


@pytest.mark.parametrize(
    "names",
    [
        ["train-images-idx3-ubyte"],
        ["train-images.idx3-ubyte"],
        ["train-images-idx3-ubyte.gz"],
        ["MNIST/raw/train-images-idx3-ubyte", "MNIST/raw/train-images-idx3-ubyte.gz"],
    ],
)
def test_an_idx_folder_gives_its_training_images(tmp_path, names):
    files = [write(tmp_path / name, idx(GREY[:, 0].numpy())) for name in names]
    write(files[0].with_name("t10k-images-idx3-ubyte"), idx(GREY[:2, 0].numpy()))
    write(files[0].with_name("train-labels-idx1-ubyte"), idx(np.zeros(6, np.uint8)))
    write(files[0].with_name("._train-images-idx3-ubyte"), b"junk")
    assert torch.equal(load_images(tmp_path), GREY)
    assert torch.equal(load_images(str(files[0])), GREY)


def test_idx_floats_and_numpy_files(tmp_path):
    write(tmp_path / "floats", idx((GREY / 255).numpy().astype(">f4"), 0x0D))
    np.save(tmp_path / "one.npy", GREY[:, 0])
    np.savez(tmp_path / "unnamed.npz", GREY, np.arange(6))
    np.savez_compressed(tmp_path / "keras.npz", x_test=COLOUR, x_train=GREY, y_train=np.arange(6))
    for path in tmp_path.iterdir():
        assert torch.equal(load_images(path), GREY), path.name


@pytest.mark.parametrize(("shape", "side"), [((8, 8), 16), ((48, 100), 32), ((218, 178), 64), ((128, 128), 64)])
def test_the_size_comes_from_the_data(shape, side):
    assert load_images(np.full((2, *shape), 77, np.uint8)).equal(torch.full((2, 1, side, side), 77))


def test_resizing_crops_the_centre_and_does_not_alias():
    stripes = np.full((1, 48, 96), 255, np.uint8)
    stripes[:, :, 24:72] = [0, 0, 240] * 16
    assert (load_images(stripes, 16)[..., 2:-2].int() - 80).abs().max() <= 1


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.zeros((5, 784)), "reshape flat images"),
        (np.zeros((0, 32, 32)), "no images"),
        (np.zeros((32, 32, 3)), "looks like one image"),
        (np.zeros((5, 3, 32, 3)), "either end could be the channels"),
        (np.zeros((5, 2, 32, 32)), "1, 3 or 4 channels"),
        (np.full((5, 32, 32), 256), r"\[0, 255\]"),
        (np.ones((5, 32, 32), np.uint8), "all 0 or 1"),
        (np.linspace(-0.42, 2.8, 1024).reshape(1, 32, 32), r"span \[-0.42, 2.8\]"),
        (np.linspace(0, 1.2, 1024).reshape(1, 32, 32), r"span \[0, 1.2\]"),
        (np.stack([np.zeros((32, 32)), np.full((32, 32), np.nan)]), "image 1 holds NaN"),
        (np.full((5, 32, 32), "a"), "must be numbers"),
        ({"images": 1}, "not as dict"),
    ],
)
def test_an_unclear_array_is_refused_with_the_cause(array, message):
    with pytest.raises(DataError, match=message):
        load_images(array)


def test_a_bad_file_is_refused_by_name(tmp_path):
    whole = idx(GREY[:, 0].numpy())
    (tmp_path / "empty").mkdir()
    (tmp_path / "cut.gz").write_bytes(gzip.compress(whole)[:-99])
    np.save(tmp_path / "objects.npy", np.array([{}]), allow_pickle=True)
    np.savez(tmp_path / "two.npz", first=GREY, second=GREY)
    for name in ("a", "b"):
        write(tmp_path / "sets" / f"{name}-train-images-idx3-ubyte", whole)
    faults = {
        tmp_path / "missing": "no such file",
        tmp_path / "empty": "no IDX images",
        tmp_path / "sets": "several sets",
        tmp_path / "cut.gz": "cannot be read",
        tmp_path / "objects.npy": "cannot be read",
        tmp_path / "two.npz": "first, second",
        write(tmp_path / "short", whole[:-1]): "promises 6,144 bytes and 6,143 follow",
        write(tmp_path / "labels", idx(np.zeros(6, np.uint8))): "are these labels",
        write(tmp_path / "notes.txt", b"hello"): "does not begin as an IDX file",
    }
    for path, message in faults.items():
        with pytest.raises(DataError, match=f"{path.name}.*{message}"):
            load_images(path)
