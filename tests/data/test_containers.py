"""Files that hold many images give the same images and labels as an array would, or say why not."""

import gzip
import io
import json
import pickle
import shutil
import sys
import tarfile

import h5py
import numpy as np
import pyarrow as pa
import pytest
import torch
from PIL import Image
from pyarrow import parquet

from fastgman import DataError, load_images
from fastgman.data.formats import hdf5
from fastgman.data.labels import load_labels
from tests.support.common import noise_images

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

COLOUR = noise_images(6, 3, 32)
PHOTOS = COLOUR.permute(0, 2, 3, 1).numpy()
GREY = noise_images(6, 1, 16)
GREY[:, :, 0, 0] = GREY[:, :, -1, -1] = 0
ROWS = GREY.flatten(1).tolist()
LABELS, NAMES = [2, 0, 1, 1, 0, 2], ("owl", "cat", "dog")


def png(photo):
    file = io.BytesIO()
    Image.fromarray(photo).save(file, "PNG")
    return file.getvalue()


def write(folder, files):
    for name, contents in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(contents, np.ndarray):
            np.save(folder / name, contents)
        else:
            (folder / name).write_bytes(contents.encode() if isinstance(contents, str) else contents)
    return folder


def tar(files, mode="w"):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode=mode) as archive:
        for name, contents in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(contents)
            archive.addfile(member, io.BytesIO(contents))
    return file.getvalue()


def table(rows, **more):
    """As Hugging Face writes it."""
    columns = {
        "img": [{"bytes": png(PHOTOS[row]), "path": None} for row in rows],
        "label": [LABELS[row] for row in rows],
    }
    features = {"img": {"_type": "Image"}, "label": {"names": NAMES, "_type": "ClassLabel"}}
    file, metadata = io.BytesIO(), {"huggingface": json.dumps({"info": {"features": features}})}
    parquet.write_table(pa.table(columns | more, metadata=metadata), file, row_group_size=2)
    return file.getvalue()


def h5(**arrays):
    file = io.BytesIO()
    with h5py.File(file, "w") as root:
        for name, array in arrays.items():
            root.create_dataset(name.replace("__", "/"), data=array, compression="gzip")
    return file.getvalue()


def npz(**arrays):
    file = io.BytesIO()
    np.savez(file, **arrays)
    return file.getvalue()


def csv(header, rows, delimiter=",", end="\n"):
    return "".join(delimiter.join(map(str, row)) + end for row in [header] * bool(header) + rows)


def assert_holds(source, images, classes):
    assert torch.equal(load_images(source), images)
    labels = load_labels(source)
    assert (labels and (labels.indices.tolist(), labels.classes)) == (classes and (LABELS, classes))


DIGITS = ("0", "1", "2")
FLAT = COLOUR.flatten(1).numpy()
PICTURES = {f"00000/{index}.png": png(photo) for index, photo in enumerate(PHOTOS)}
WEB = {name.replace(".png", ".cls"): b"%d\n" % label for name, label in zip(PICTURES, LABELS, strict=True)} | PICTURES
FOLDERS = {
    "stylegan": (
        PICTURES | {"dataset.json": json.dumps({"labels": list(zip(PICTURES, LABELS, strict=True))[::-1]})},
        DIGITS,
    ),
    "stylegan unlabelled": (PICTURES | {"dataset.json": '{"labels": null}'}, None),
    "npy each": ({f"{index}.npy": photo for index, photo in enumerate(PHOTOS)}, None),
    "npy shards": ({"part-1.npy": PHOTOS[4:], "part-0.npy": COLOUR[:4].numpy()}, None),
    "npy keras": (
        {"x_train.npy": PHOTOS, "y_train.npy": np.eye(3)[LABELS], "x_test.npy": PHOTOS[:2], "y_test.npy": np.arange(2)},
        DIGITS,
    ),
    "npy labelled shards": (
        {"x_0.npy": PHOTOS[:4], "y_0.npy": np.eye(9)[LABELS[:4]], "x_1.npy": PHOTOS[4:], "y_1.npy": np.eye(9)[[0, 2]]},
        DIGITS,
    ),
    "npz each": ({f"{row}.npz": npz(image=PHOTOS[row], label=LABELS[row]) for row in range(6)}, DIGITS),
    "npz camel case": ({"a.npz": npz(trainX=PHOTOS, trainY=LABELS, testX=PHOTOS[:2], testY=[0, 1])}, DIGITS),
    "splits in a folder for training": (
        {"training/train.npz": npz(data=PHOTOS, target=LABELS), "training/test.npz": npz(data=PHOTOS)},
        DIGITS,
    ),
    "parquet": (
        {
            "data/train-00000-of-00002.parquet": table(range(5)),
            "data/train-00001-of-00002.parquet": table([5]),
            "data/test-00000-of-00001.parquet": table([0]),
            "README.md": "# Birds",
        },
        NAMES,
    ),
    "hdf5": (
        {"a.h5": h5(train__images=PHOTOS, train__labels=LABELS, test__images=PHOTOS[:2], test__labels=[0, 1])},
        DIGITS,
    ),
    "hdf5 named": ({"a.hdf5": h5(train_set_x=PHOTOS, train_set_y=LABELS, list_classes=np.array(NAMES, "S"))}, NAMES),
    "hdf5 each": ({"a.h5": h5(**{f"photo{index}": photo for index, photo in enumerate(PHOTOS)})}, None),
    "cifar-100": (
        {
            "cifar-100-python/train": pickle.dumps({b"data": FLAT, b"fine_labels": LABELS, b"coarse_labels": [0] * 6}),
            "cifar-100-python/test": b"",
            "cifar-100-python/meta": pickle.dumps({b"fine_label_names": [name.encode() for name in NAMES]}),
        },
        NAMES,
    ),
    "cifar-100 binary": (
        {
            "train.bin": np.column_stack([[9] * 6, LABELS, FLAT]).astype("u1").tobytes(),
            "fine_label_names.txt": "\n".join(NAMES) + "\n\n",
        },
        NAMES,
    ),
}


@pytest.mark.parametrize(("files", "classes"), FOLDERS.values(), ids=FOLDERS)
def test_a_folder_and_its_archives_give_its_images_and_labels(tmp_path, files, classes):
    folder = write(tmp_path / "set", files)
    archives = [shutil.make_archive(str(tmp_path / kind / "set"), kind, tmp_path, "set") for kind in ("zip", "gztar")]
    for source in (folder, *archives, tmp_path / "zip"):
        assert_holds(source, COLOUR, classes)


def test_a_folder_of_tars_is_one_set(tmp_path):
    shards = [{name: contents for name, contents in WEB.items() if name[6] in part} for part in ("012", "345")]
    assert_holds(write(tmp_path, {"0.tar": tar(shards[0]), "1.tgz": tar(shards[1], "w:gz")}), COLOUR, DIGITS)


def test_an_npz_may_hold_an_array_for_each_image(tmp_path):
    np.savez(tmp_path / "a.npz", *PHOTOS)
    assert_holds(tmp_path / "a.npz", COLOUR, None)


def test_grey_arrays_are_never_taken_for_colour_or_dropped_in_silence(tmp_path):
    grey = noise_images(8, 1, 16)
    shards = write(tmp_path / "shards", {"0.npy": grey[:5, 0].numpy(), "1.npy": grey[5:, 0].numpy()})
    assert torch.equal(load_images(shards), grey)
    write(tmp_path, {"three.npz": npz(images=grey[:3, 0]), "mixed.h5": h5(a=PHOTOS[0], b=grey[0, 0], c=PHOTOS[1])})
    with pytest.raises(DataError, match="one colour image or 3 grey ones"):
        load_images(tmp_path / "three.npz")
    with pytest.warns(UserWarning, match="do not include what is in b$"):
        assert torch.equal(load_images(tmp_path / "mixed.h5"), COLOUR[:2])


def test_hdf5_images_that_lie_in_another_file(tmp_path):
    write(tmp_path, {"part.h5": h5(x=PHOTOS)})
    layout = h5py.VirtualLayout(PHOTOS.shape, "u1")
    layout[:] = h5py.VirtualSource("part.h5", "x", PHOTOS.shape)
    with h5py.File(tmp_path / "virtual.h5", "w") as virtual, h5py.File(tmp_path / "linked.h5", "w") as linked:
        virtual.create_virtual_dataset("images", layout)
        linked["images"], linked["thumbnails"] = h5py.ExternalLink("part.h5", "x"), PHOTOS[:2]
    for name in ("virtual.h5", "linked.h5"):
        assert torch.equal(load_images(tmp_path / name), COLOUR)
    write(tmp_path, {"a.tar": tar({"virtual.h5": (tmp_path / "virtual.h5").read_bytes()})})
    with pytest.raises(DataError, match="unpack the archive"):
        load_images(tmp_path / "a.tar")


def test_a_table_beside_a_stack_of_images_is_not_one_of_them(tmp_path):
    with pytest.warns(UserWarning, match=r"what is in codes\.npy"):
        assert torch.equal(
            load_images(write(tmp_path, {"a.npy": PHOTOS, "codes.npy": FLAT.T[:99].repeat(2, 1)})), COLOUR
        )


def test_a_compressed_tar_is_read_through_once_whatever_its_order(tmp_path, monkeypatch):
    write(tmp_path, {"a.tgz": tar({f"{index:03}.png": png(PHOTOS[0]) for index in reversed(range(40))}, "w:gz")})
    rewinds, rewind = [], gzip._GzipReader._rewind
    monkeypatch.setattr(gzip._GzipReader, "_rewind", lambda self: rewinds.append(1) or rewind(self))
    assert len(load_images(tmp_path / "a.tgz")) == 40
    assert len(rewinds) <= 1


def test_a_large_hdf5_array_is_read_in_parts(tmp_path, monkeypatch):
    monkeypatch.setattr(hdf5, "LARGE_ARRAY", 1000)
    monkeypatch.setattr(hdf5, "_BYTES_AT_ONCE", 10_000)
    monkeypatch.setattr(hdf5, "check_fits_memory", None)  # which reading it whole would call
    assert torch.equal(load_images(write(tmp_path, {"a.h5": h5(data=PHOTOS / 255)}) / "a.h5"), COLOUR)


PIXELS = [f"pixel{index}" for index in range(256)]
FIRST = [[label, *row] for label, row in zip(LABELS, ROWS, strict=True)]
LAST = [[*row, label] for label, row in zip(LABELS, ROWS, strict=True)]
SPACED = [[label, " ".join(map(str, row)), "Training"] for label, row in zip(LABELS, ROWS, strict=True)]
ALPHABETICAL = [0, *(1 + np.argsort(PIXELS))]
TABLES = {
    "kaggle": csv(["label", *PIXELS], FIRST),
    "rows by columns": csv(["label", *(f"{y}x{x}" for y in range(1, 17) for x in range(1, 17))], FIRST),
    "spreadsheet": "\ufeffDigits;;\r\n;;\r\n" + csv(["Label ", *PIXELS, ""], FIRST, ";", "\r\n") + ";;\r\n",
    "pandas": csv(["", *range(256), "label"], [[index, *row] for index, row in enumerate(LAST)]),
    "numbered": csv(list(range(257)), FIRST),
    "sorted columns": csv(["label", *sorted(PIXELS)], np.array(FIRST)[:, ALPHABETICAL].tolist()),
    "floats": csv(["digit", *PIXELS], (np.array(FIRST) / [1, *[255] * 256]).tolist(), "\t"),
    "no header": csv(None, FIRST),
    "no header, label last": csv(None, LAST),
    "fer": csv(["emotion", "pixels", "Usage"], [*SPACED, [*SPACED[0][:2], "PublicTest"]]),
    "lists": csv(["id", "image", "class"], [[7, f'"{row[1:]}"', row[0]] for row in FIRST]),
}


@pytest.mark.parametrize("text", TABLES.values(), ids=TABLES)
def test_a_pixel_table_as_people_save_it(tmp_path, text):
    write(tmp_path, {"train.csv": text, "test.csv": csv(PIXELS, ROWS), "submission.csv": "id,label\n1,0\n"})
    for source in (tmp_path, tmp_path / "train.csv"):
        assert_holds(source, GREY, DIGITS)
    assert_holds(write(tmp_path, {"a.csv.gz": gzip.compress(csv(PIXELS, ROWS).encode())}) / "a.csv.gz", GREY, None)


def test_an_unnamed_label_column_is_found_whatever_the_order_of_the_rows(tmp_path):
    digits = load_images(None)[:60, :, 8:24, 0:16].clone()
    digits[:, :, [0, -1]] = 0
    ramps = (torch.arange(60).view(-1, 1, 1, 1) + torch.arange(100, 116).expand(1, 16, 16)).byte()
    for images, labels in ((digits, [0] * 55 + [1] * 5), (digits, [7] * 60), (ramps, [0] * 60)):
        rows = images.flatten(1).numpy()
        for columns in ([labels, rows], [rows, labels]):
            np.savetxt(tmp_path / "a.csv", np.column_stack(columns), "%d", ",")
            assert torch.equal(load_images(tmp_path / "a.csv"), images)
    np.savetxt(tmp_path / "a.csv", np.column_stack([range(60), digits.flatten(1)]), "%d", ",")
    assert load_labels(tmp_path / "a.csv") is None  # an index


def test_a_missing_label_in_a_table_is_not_a_class(tmp_path):
    with pytest.raises(DataError, match="image 6 has none"):
        load_labels(write(tmp_path, {"a.csv": csv(["label", *PIXELS], [*FIRST, ["NA", *ROWS[0]]])}))


WHOLE_TAR = tar(PICTURES)
SECOND_HEADER = WHOLE_TAR.index(b"00000/1.png")
REFUSED = [
    ({"a.tar": WHOLE_TAR[:SECOND_HEADER]}, "truncated or damaged after 1 files"),
    ({"a.tar": WHOLE_TAR.replace(b"00000/3.png", b"00000/x.png")}, "truncated or damaged after 3 files"),
    ({"a.tgz": gzip.compress(WHOLE_TAR)[:-4]}, r"a\.tgz cannot be read"),
    ({"train-00001-of-00002.parquet": table([0, 1])}, "only 1 of the 2 shards"),
    ({f"{size}/train-0-of-1.parquet": table([0, 1]) for size in ("big", "small")}, "several sets"),
    ({"a.parquet": "version https://git-lfs.github.com/spec/v1", "banner.png": png(PHOTOS[0])}, "git lfs pull"),
    ({"a.parquet": table([0, 1], img=[b"junk", None])}, r"a\.parquet, row 0: it is damaged"),
    ({"a.h5": h5(left=PHOTOS, right=PHOTOS)}, "left, right"),
    ({"a.h5": h5(images=PHOTOS)[:-99]}, r"a\.h5 cannot be read"),
    ({"cat.npy": np.zeros((900, 784), "u1"), "dog.npy": np.zeros((800, 784), "u1")}, "reshape flat images"),
    ({"a.csv": csv(["label", *PIXELS], [*FIRST, FIRST[0][:-1]])}, "line 8 has 256 cells"),
    ({"a.csv": csv(["label", *PIXELS], [[1, "", *ROWS[0][1:]]])}, "line 2 has 255 pixels"),
    ({"a.csv": csv(["label", *PIXELS], [FIRST[0], [1, "0,5", *ROWS[0][1:]]], ";")}, "line 3 has the pixel '0,5'"),
    ({"a.csv": csv(["emotion", "pixels", "Usage"], [[0, "", "Training"], *SPACED])}, "line 2 has 0 pixels"),
    ({"a.csv": csv(None, [[*row[:-1], row[0]] for row in FIRST])}, "first or its last column"),
    ({"a.csv": csv([f"pixel{index}" for index in range(768)], [ROWS[0] * 3])}, "768 columns"),
    ({"a.csv": TABLES["kaggle"].encode("utf-16")}, "not UTF-8"),
]


@pytest.mark.parametrize(("files", "message"), REFUSED, ids=range(len(REFUSED)))
def test_a_damaged_partial_or_unclear_container_is_refused(tmp_path, files, message):
    with pytest.raises(DataError, match=message):
        load_images(write(tmp_path, files))


@pytest.mark.parametrize(
    ("module", "extra", "name"), [("h5py", "hdf5", "a.h5"), ("pyarrow.parquet", "parquet", "a.parquet")]
)
def test_a_missing_library_is_named_and_a_banner_is_no_way_round(tmp_path, monkeypatch, module, extra, name):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(DataError, match=f"extra '{extra}'"):
        load_images(write(tmp_path, {name: b"", "banner.png": png(PHOTOS[0])}))


def test_pictures_never_stand_in_for_a_larger_set_beside_them(tmp_path):
    banner = {"banner.png": png(PHOTOS[0])}
    for name, contents in {"a.npy": PHOTOS, "a.h5": h5(x=PHOTOS), "a.tar": WHOLE_TAR, "a.csv": TABLES["fer"]}.items():
        with pytest.raises(DataError, match=rf"several sets of images \({name}; .*banner"):
            load_images(write(tmp_path / name[2:], banner | {name: contents}))
    with pytest.warns(UserWarning, match=r"do not include what is in banner\.png"):
        assert_holds(write(tmp_path / "repository", banner | FOLDERS["parquet"][0]), COLOUR, NAMES)


def test_a_preview_never_stands_in_for_a_set_that_cannot_be_read(tmp_path):
    lists = io.BytesIO()
    parquet.write_table(pa.table({"image": FLAT.tolist()}), lists)
    for name, contents in {"a.npy": FLAT, "a.parquet": lists.getvalue(), "a.pkl": pickle.dumps(PHOTOS)}.items():
        with pytest.raises(DataError, match=f"only previews of what is in {name}"):
            load_images(write(tmp_path / name[2:], {"banner.png": png(PHOTOS[0]), name: contents}))


@pytest.mark.parametrize("mode", ["w", "w:gz"])
def test_a_half_unpacked_tar_is_refused_and_a_whole_one_is_not_mentioned(tmp_path, mode):
    pictures = {f"{index}.png": png(PHOTOS[0]) for index in range(20)}
    write(tmp_path, pictures | {"a.tar" + mode[2:].replace("gz", ".gz"): tar(pictures, mode)})
    assert len(load_images(tmp_path)) == 20
    (tmp_path / "7.png").unlink()
    with pytest.raises(DataError, match="unpack the archive again"):
        load_images(tmp_path)


def test_images_that_are_listed_misnamed_or_overwritten_are_pointed_out(tmp_path):
    write(tmp_path / "cut", FOLDERS["stylegan"][0])
    (tmp_path / "cut/00000/3.png").unlink()
    write(tmp_path / "scraped", PICTURES | dict.fromkeys(["0042", "a.jpg.1", "a.jpg.json", "LICENSE"], b""))
    with tarfile.open(tmp_path / "twice.tar", "w") as archive:
        for index in range(2):
            archive.add(tmp_path / f"cut/00000/{index}.png", "a.png")
    said = {"cut": "not there: 00000/3.png$", "scraped": "in 0042, a.jpg.1$", "twice.tar": "several files named a.png"}
    for name, message in said.items():
        with pytest.warns(UserWarning, match=message):
            load_images(tmp_path / name)


def test_other_files_beside_pictures_are_named_only_if_they_hold_images(tmp_path):
    harmless = {
        "labels.npy": np.arange(6),
        "features.npy": np.zeros((60, 64)),
        "list.csv": "a,b\n",
        "all.tar": WHOLE_TAR,
    }
    assert torch.equal(load_images(write(tmp_path, PICTURES | harmless)), COLOUR)
    (tmp_path / "features.npy").unlink()
    with pytest.warns(UserWarning, match=r"do not include what is in scan\.dcm, .*more\.npy"):
        assert torch.equal(load_images(write(tmp_path, {"more.npy": PHOTOS[:2], "scan.dcm": b""})), COLOUR)
