"""Files that hold one array of images: IDX, NumPy's and CIFAR-10's."""

import gzip
import pickle
import struct
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import DataError
from .limits import check_fits_memory

FORMATS = "a folder or zip of images, an IDX file or its folder, a CIFAR-10 folder, or a .npy or .npz file"

_IDX_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_IMAGE_KEYS = ("images", "x_train", "train_images")
_CIFAR_SHAPE = (3, 32, 32)


def read_numpy(path: Path) -> np.ndarray:
    """A .npy file is mapped, not read."""
    loaded = np.load(path, mmap_mode="r", allow_pickle=False)
    if isinstance(loaded, np.ndarray):
        return loaded
    with loaded:
        check_fits_memory(sum(member.file_size for member in loaded.zip.infolist()), "its arrays")
        keys = [key for key in loaded.files if key.lower() in _IMAGE_KEYS] or loaded.files
        arrays = {key: array for key in keys if np.ndim(array := loaded[key]) >= 3 or len(keys) == 1}
        if len(arrays) != 1:
            raise DataError(f"which of its arrays ({', '.join(keys)}) holds the images is not clear; name it 'images'")
        return np.asarray(arrays.popitem()[1])


def read_idx(path: Path) -> np.ndarray:
    with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rb") as file:
        magic = file.read(4)
        if len(magic) < 4 or magic[:2] != b"\0\0" or magic[2] not in _IDX_DTYPES:
            raise DataError(f"{path.name} does not begin as an IDX file does; give {FORMATS}")
        dtype, shape = np.dtype(_IDX_DTYPES[magic[2]]), struct.unpack(f">{magic[3]}I", file.read(4 * magic[3]))
        expected = prod(shape) * dtype.itemsize
        check_fits_memory(expected, f"the array in {path.name}")
        body = file.read(expected + 1)
    if len(body) != expected:
        found = f"{len(body):,}" if len(body) < expected else "more"
        raise DataError(f"{path.name} is damaged: its header promises {expected:,} bytes and {found} follow")
    return np.frombuffer(body, dtype).reshape(shape)


def find_idx(folder: Path) -> Path | None:
    """The training images, in MNIST's own layout or in torchvision's, which keeps them in MNIST/raw."""
    files = [path for place in ("", "raw/", "*/raw/") for path in sorted(folder.glob(f"{place}[!.]*idx3?ubyte*"))]
    images = [path for path in files if path.is_file()]
    training = [path for path in images if "train" in path.name.lower()] or images
    if tests := [path.name for path in training if "t10k" in path.name or "test" in path.name.lower()]:
        raise DataError(f"the folder has only test images ({tests[0]}); to train on those, give the file's path")
    # An unpacked file beside its .gz is the same data. The loop ends on the .gz, whose checksum guards it.
    distinct = {path.with_suffix("") if path.suffix.lower() == ".gz" else path: path for path in training}
    if len(distinct) > 1:
        names = ", ".join(str(path.relative_to(folder)) for path in distinct.values())
        raise DataError(f"the folder has several sets of images ({names}); give the path of one")
    return next(iter(distinct.values()), None)


def find_cifar(folder: Path) -> list[Path]:
    """The training batches, in the Python or the binary form."""
    patterns = (f"{place}data_batch_[1-5]{end}" for place in ("", "cifar-10-batches-*/") for end in (".bin", ""))
    batches: list[Path] = next(filter(None, (sorted(folder.glob(pattern)) for pattern in patterns)), [])
    for number, batch in enumerate(batches, 1):
        if batch.stem != f"data_batch_{number}" or batch.stat().st_size == 0:
            raise DataError(f"data_batch_{number} is missing or empty")
    return batches


def read_cifar_batch(path: Path) -> tuple[np.ndarray, list[int]]:
    """Its images and their labels."""
    if path.suffix == ".bin":
        records = np.fromfile(path, np.uint8).reshape(-1, 1 + prod(_CIFAR_SHAPE))
        return records[:, 1:].reshape(-1, *_CIFAR_SHAPE), records[:, 0].tolist()
    with path.open("rb") as file:
        batch = _ArraysOnly(file, encoding="latin1").load()
    data = batch.get("data", batch.get(b"data")) if isinstance(batch, dict) else None
    if not isinstance(data, np.ndarray) or data.shape[1:] != (prod(_CIFAR_SHAPE),):
        raise DataError(f"{path.name} is not a CIFAR-10 batch: it has no 'data' of shape [n, 3072]")
    return data.reshape(-1, *_CIFAR_SHAPE), list(batch.get("labels", batch.get(b"labels", [])))


class _ArraysOnly(pickle.Unpickler):
    """Builds plain values and NumPy arrays, and calls nothing else that a pickle names."""

    def find_class(self, module: str, name: str) -> Any:
        empty = np.zeros(1)
        allowed = {
            "numpy.ndarray": np.ndarray,
            "numpy.dtype": np.dtype,
            "numpy.core.multiarray._reconstruct": empty.__reduce__()[0],
            "numpy.core.numeric._frombuffer": empty.__reduce_ex__(5)[0],
            "_codecs.encode": lambda text, _: text.encode("latin1"),
        }
        try:
            return allowed[f"{module}.{name}".replace("._core.", ".core.")]
        except KeyError:
            raise pickle.UnpicklingError(f"it asks to run {module}.{name}, which no CIFAR-10 batch does") from None
