"""From a path to the array that it holds."""

import gzip
import struct
import zipfile
import zlib
from math import prod
from pathlib import Path

import numpy as np

from ..errors import DataError

DIGITS = Path(__file__).with_name("digits.npz")  # 5,000 MNIST digits; digits.txt has their credit and terms

_IDX_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_IMAGE_KEYS = ("images", "x_train", "train_images")
_FORMATS = "an IDX file (gzipped or not), a folder of IDX files, or a .npy or .npz file"


def read_array(path: Path) -> np.ndarray:
    if not path.exists():
        raise DataError("there is no such file or folder")
    try:
        if path.is_dir():
            return read_array(_training_images_in(path))
        if path.suffix.lower() in (".npy", ".npz"):
            return _read_numpy(path)
        return _read_idx(path)
    except DataError:
        raise
    except (OSError, EOFError, ValueError, struct.error, zlib.error, zipfile.BadZipFile) as error:
        raise DataError(f"{path.name} cannot be read: {error}") from error


def _training_images_in(folder: Path) -> Path:
    """MNIST's own layout, or torchvision's, which keeps the files in MNIST/raw."""
    files = [path for pattern in ("*", "raw/*", "*/raw/*") for path in sorted(folder.glob(pattern)) if path.is_file()]
    images = [path for path in files if "idx3" in path.name.lower() and not path.name.startswith(".")]
    training = [path for path in images if "train" in path.name.lower()] or images
    # An unpacked file beside its .gz is the same data. The loop ends on the .gz, whose checksum guards it.
    distinct = {path.with_suffix("") if path.suffix.lower() == ".gz" else path: path for path in training}
    if not distinct:
        raise DataError(f"the folder has no IDX images, such as train-images-idx3-ubyte.gz; give {_FORMATS}")
    if len(distinct) > 1:
        names = ", ".join(str(path.relative_to(folder)) for path in distinct.values())
        raise DataError(f"the folder has several sets of images ({names}); give the path of one")
    return distinct.popitem()[1]


def _read_numpy(path: Path) -> np.ndarray:
    loaded = np.load(path, mmap_mode="r", allow_pickle=False)
    if isinstance(loaded, np.ndarray):
        return loaded
    with loaded:
        keys = [key for key in loaded.files if key.lower() in _IMAGE_KEYS] or loaded.files
        arrays = {key: array for key in keys if np.ndim(array := loaded[key]) >= 3 or len(keys) == 1}
        if len(arrays) != 1:
            raise DataError(f"which of its arrays ({', '.join(keys)}) holds the images is not clear; name it 'images'")
        return np.asarray(arrays.popitem()[1])


def _read_idx(path: Path) -> np.ndarray:
    with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rb") as file:
        magic = file.read(4)
        if len(magic) < 4 or magic[:2] != b"\0\0" or magic[2] not in _IDX_DTYPES:
            raise DataError(f"{path.name} does not begin as an IDX file does; give {_FORMATS}")
        dtype, shape = np.dtype(_IDX_DTYPES[magic[2]]), struct.unpack(f">{magic[3]}I", file.read(4 * magic[3]))
        body = file.read()
    if len(body) != (expected := prod(shape) * dtype.itemsize):
        raise DataError(f"{path.name} is damaged: its header promises {expected:,} bytes and {len(body):,} follow")
    return np.frombuffer(body, dtype).reshape(shape)
