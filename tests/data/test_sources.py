import gzip
import os
import pickle
import random
import struct
import sys
import zipfile
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import Dataset, IterableDataset, TensorDataset

from fastgman import DataError, load_images
from fastgman.data import images as images_module
from fastgman.data import limits
from fastgman.data.sources import DIGITS
from tests.support.common import assert_equal_states, noise_images, small_trainer, state_of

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


def test_28_pixels_are_padded_only_on_a_black_border():
    digits = np.load(DIGITS)["images"][:8].copy()
    digits[:, 0, 4:24] = 200  # clothes reach the edge
    assert np.array_equal(load_images(digits)[:, 0], np.pad(digits, [(0, 0), (2, 2), (2, 2)]))
    on_white = [Image.fromarray(255 - digit) for digit in digits]
    assert np.array_equal(load_images(on_white)[:, 0], [image.resize((32, 32)) for image in on_white])


@pytest.mark.parametrize(
    "form",
    [
        lambda x: x,
        lambda x: x.numpy(),
        lambda x: x.permute(0, 2, 3, 1).contiguous().numpy(),
        lambda x: np.asfortranarray(x.numpy()).astype(">i2"),
        lambda x: x.flip(0).numpy()[::-1],
        lambda x: x.long(),
        lambda x: x.numpy().astype(np.uint16) * 257,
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
        (np.zeros((28, 28, 500)), r"could be \[H, W, n\]"),
        (np.full((5, 32, 32), 4095, np.uint16), r"span \[4095"),
        ([GREY[0] / 255, GREY[1]], "mix float32 and uint8"),
        (np.zeros((3, 32, 32)), "one colour image or 3 grey ones"),
        (np.zeros((64, 64, 13)), r"could be \[H, W, n\]"),
        (np.zeros((48, 64, 13)), r"could be \[H, W, n\]"),
        ("", "no such file"),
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
    write(tmp_path / "tests" / "t10k-images-idx3-ubyte", whole)
    write(tmp_path / "gap" / "data_batch_2.bin", bytes(3073))
    write(tmp_path / "void" / "data_batch_1.bin", b"")
    faults = {
        tmp_path / "tests": "only test images",
        tmp_path / "gap": "data_batch_1 is missing",
        tmp_path / "void": "data_batch_1 is missing or empty",
        write(tmp_path / "header.npy", b"\x93NUMPY\x01\x00\x04\x00{'a\n"): "cannot be read",
        tmp_path / "missing": "no such file",
        tmp_path / "empty": "holds no images",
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


def test_channels_can_be_converted():
    assert torch.equal(load_images(GREY, channels=3), GREY.expand(-1, 3, -1, -1))
    assert torch.equal(load_images(GREY.expand(-1, 3, -1, -1), channels=1), GREY)
    assert torch.equal(load_images(COLOUR, channels=4), torch.cat([COLOUR, torch.full_like(GREY, 255)], 1))


def test_floats_round_to_nearest():
    assert load_images(np.resize([0.4, 0.6, 254.4, 254.6], (1, 16, 16)))[0, 0, 0, :4].tolist() == [0, 1, 254, 255]


def test_one_line_says_what_was_found_and_done(capsys):
    load_images(None)
    load_images(np.zeros((2, 40, 50, 3), np.float32))
    load_images(GREY, progress=False)
    assert capsys.readouterr().err.splitlines() == [
        "the demo digits: 5,000 images of 1×28×28 in [0, 255], padded to 1×32×32",
        "the data: 2 images of 3×40×50 in [0, 1], cropped and resized to 3×32×32",
    ]


def cifar_batch(images, protocol):
    return pickle.dumps({"data": images.flatten(1).numpy(), "labels": [0] * len(images)}, protocol)


@pytest.mark.parametrize("place", ["", "cifar-10-batches-py"])
@pytest.mark.parametrize("protocol", [2, 4, 5, "binary"])
def test_a_cifar_folder_gives_its_training_batches(tmp_path, place, protocol):
    for name, images in (("data_batch_2", COLOUR[4:]), ("data_batch_1", COLOUR[:4]), ("test_batch", COLOUR)):
        if protocol == "binary":
            write(tmp_path / place / f"{name}.bin", b"".join(b"\7" + image.numpy().tobytes() for image in images))
        else:
            write(tmp_path / place / name, cifar_batch(images, protocol))
    with pytest.warns(UserWarning, match="only 2 of CIFAR-10's 5"):
        assert torch.equal(load_images(tmp_path), COLOUR)


@pytest.mark.filterwarnings("ignore:only 1 of")
def test_no_code_in_a_cifar_pickle_runs(tmp_path):
    class Planted:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    write(tmp_path / "data_batch_1", pickle.dumps({"data": Planted()}))
    with pytest.raises(DataError, match=r"data_batch_1.*asks to run \w+\.mkdir"):
        load_images(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_data_that_would_not_fit_in_memory_are_refused_from_their_headers(tmp_path, monkeypatch):
    write(tmp_path / "huge.gz", struct.pack(">2xBB3I", 8, 3, 2**31, 2**12, 2**12))
    with pytest.raises(DataError, match=r"would take 33,554,432\.0 GiB"):
        load_images(tmp_path / "huge.gz")
    np.savez_compressed(tmp_path / "blank.npz", np.zeros((100, 32, 32), np.uint8))
    monkeypatch.setattr(limits, "host_bytes", lambda: 50_000)
    for source in (tmp_path / "blank.npz", np.zeros((200, 8, 8), np.uint8)):
        with pytest.raises(DataError, match="would take"):
            load_images(source)


def test_a_large_npy_file_stays_on_the_disk_and_trains_the_same(tmp_path, monkeypatch):
    np.save(tmp_path / "large.npy", COLOUR.permute(0, 2, 3, 1).contiguous())
    monkeypatch.setattr(images_module, "LARGE_ARRAY", 1000)
    mapped = load_images(tmp_path / "large.npy")
    assert mapped.stride(1) == 1  # the file's own layout, so not a copy
    small_trainer(tmp_path / "run", data=tmp_path / "large.npy").fit(2)
    assert_equal_states(
        state_of(small_trainer(tmp_path / "run", data=COLOUR).fit(4)), state_of(small_trainer(data=COLOUR).fit(4))
    )


class Stream(IterableDataset):
    def __iter__(self):
        return ({"image": image.permute(1, 2, 0).numpy(), "label": 0} for image in COLOUR)


@pytest.mark.parametrize(
    "dataset",
    [
        TensorDataset(COLOUR),
        TensorDataset(COLOUR / 127.5 - 1, torch.arange(6)),
        [(Image.fromarray(image.permute(1, 2, 0).numpy()), 3) for image in COLOUR],
        list(COLOUR / 255),
        Stream(),
    ],
)
def test_a_dataset_with_or_without_labels(dataset):
    assert torch.equal(load_images(dataset), COLOUR)


def test_a_datasets_range_is_that_of_all_its_items():
    images = torch.stack([GREY[0] // 2 + 128, GREY[0]])  # the first has no negative value
    assert torch.equal(load_images(TensorDataset(images / 127.5 - 1)), images)


def test_random_transforms_give_the_same_images_each_time_and_a_failing_item_is_named():
    class Augmented(Dataset):
        def __init__(self, count):
            self.count = count

        def __len__(self):
            return self.count

        def __getitem__(self, index):
            return GREY[index].roll(random.randrange(9) + int(torch.randint(9, ())))

    assert torch.equal(load_images(Augmented(6)), load_images(Augmented(6)))
    before = torch.get_rng_state()
    for dataset, message in (
        (Augmented(7), "item 6: index 6"),
        ([GREY[0], GREY[0] * torch.nan], "item 1: it holds NaN"),
        ([], "no images"),
    ):
        with pytest.raises(DataError, match=message):
            load_images(dataset)
    assert torch.equal(torch.get_rng_state(), before)
    with pytest.warns(UserWarning, match="skipped 1 bad images: item 6"):
        assert torch.equal(load_images(Augmented(7), skip_bad=True), load_images(Augmented(6)))


def test_stop_iteration_in_an_item_is_not_the_end_of_a_dataset():
    class Searching(list):
        def __getitem__(self, index):
            return next(image for place, image in enumerate(GREY) if place == index != 4)

    with pytest.raises(DataError, match="item 4: StopIteration"):
        load_images(Searching(range(6)))


def test_celeba_is_unpacked_to_the_end_after_an_interruption(tmp_path, monkeypatch):
    folder = tmp_path / "celeba" / "img_align_celeba"
    folder.mkdir(parents=True)
    write(folder.with_name("list_eval_partition.txt"), b"".join(b"%d.png 0\n" % index for index in range(6)))
    with zipfile.ZipFile(folder.with_suffix(".zip"), "w") as archive:
        for index, image in enumerate(GREY):
            with archive.open(f"{folder.name}/{index}.png", "w") as file:
                Image.fromarray(image[0].numpy()).save(file, "PNG")
    write(folder / "0.png", b"\x89PNG")  # where it was cut short
    monkeypatch.setenv("FASTGMAN_CACHE", str(tmp_path))
    monkeypatch.setitem(sys.modules, "torchvision", SimpleNamespace(datasets=SimpleNamespace(CelebA=Mock())))
    with pytest.raises(DataError, match="unpack the archive again"):
        load_images(folder.parent)
    assert torch.equal(load_images("celeba"), GREY)
    folder.with_suffix(".zip").unlink()
    (folder / "5.png").unlink()
    with pytest.raises(DataError, match="Only 5 of its 6 images"):
        load_images("celeba")


def test_a_named_set_comes_from_torchvision_into_the_cache(tmp_path, monkeypatch):
    def fashion(root, download):
        write(Path(root, "FashionMNIST", "raw", "train-images-idx3-ubyte"), idx(GREY[:, 0].numpy()))

    def offline(root, download):
        raise RuntimeError("no route")

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FASTGMAN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setitem(
        sys.modules, "torchvision", SimpleNamespace(datasets=SimpleNamespace(FashionMNIST=fashion, MNIST=offline))
    )
    small_trainer("fashion-mnist", data="fashion-mnist").fit(1)  # a run of that name does not hide the set
    assert torch.equal(load_images("fashion-mnist"), GREY)
    with pytest.raises(DataError, match=r"mnist: it cannot be downloaded.*no route"):
        load_images("mnist")
    monkeypatch.setitem(sys.modules, "torchvision", None)
    with pytest.raises(DataError, match="extra 'datasets'"):
        load_images("celeba")
