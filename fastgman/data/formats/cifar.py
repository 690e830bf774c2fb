"""The folders of CIFAR-10 and CIFAR-100, in the Python or the binary form."""

import pickle
import posixpath
import re
import warnings
from math import prod
from typing import Any

import numpy as np

from ...errors import DataError
from ..contents import Contents, Files, RawLabels
from ..messages import listed, parsing

_SHAPE = (3, 32, 32)
_BATCH = re.compile(r"data_batch_[1-5](\.bin)?")
_BATCHES = 5
_USUAL_FOLDER = re.compile(r"|cifar-10-batches-[^/]*|cifar-100-[^/]*")
# CIFAR-100's one training file has a common name, so it counts only beside the names of its classes.
_HUNDRED = {"train": "meta", "train.bin": "fine_label_names.txt"}


def find(files: Files, anywhere: bool) -> Contents | None:
    """The training images among the files. CIFAR-100's labels are its 100 fine ones."""
    sets: dict[tuple[str, bool], list[str]] = {}  # by folder, and whether the form is Python's
    for name in files:
        folder, base = posixpath.split(name)
        is_training = _BATCH.fullmatch(base) or (base in _HUNDRED and posixpath.join(folder, _HUNDRED[base]) in files)
        if is_training and (anywhere or _USUAL_FOLDER.fullmatch(folder)):
            sets.setdefault((folder, not base.endswith(".bin")), []).append(name)
    if not sets:
        return None
    # The two forms of one set hold the same images.
    if len({posixpath.basename(names[0]) in _HUNDRED for names in sets.values()}) > 1:
        raise DataError(f"it has several sets of images ({listed([folder for folder, _ in sets])}); give one folder")
    (folder, _), batches = min(sets.items())

    def labels() -> RawLabels:
        return RawLabels([label for name in batches for label in _read(files, name)[1]], _class_names(files, folder))

    def images() -> np.ndarray:
        _check_complete(files, batches)
        return np.concatenate([_read(files, name)[0] for name in batches])

    return Contents(images, labels)


def _check_complete(files: Files, batches: list[str]) -> None:
    if posixpath.basename(batches[0]) in _HUNDRED:
        return
    for number, name in enumerate(batches, 1):
        with files[name]() as file:
            if not name.removesuffix(".bin").endswith(str(number)) or not file.read(1):
                raise DataError(f"data_batch_{number} is missing or empty")
    if len(batches) < _BATCHES:
        warnings.warn(f"only {len(batches)} of CIFAR-10's {_BATCHES} training batches are there", stacklevel=2)


def _read(files: Files, name: str) -> tuple[np.ndarray, list[int]]:
    """The images and the labels in one file."""
    if name.endswith(".bin"):
        label_bytes = 2 if posixpath.basename(name) in _HUNDRED else 1  # the coarse label comes before the fine one
        with parsing(name), files[name]() as file:
            records = np.frombuffer(file.read(), np.uint8).reshape(-1, label_bytes + prod(_SHAPE))
        return records[:, label_bytes:].reshape(-1, *_SHAPE), records[:, label_bytes - 1].tolist()
    batch = _unpickled(files, name)
    data = batch.get("data")
    if not isinstance(data, np.ndarray) or data.shape[1:] != (prod(_SHAPE),):
        raise DataError(f"{name} is not a CIFAR batch: it has no 'data' of shape [n, 3072]")
    return data.reshape(-1, *_SHAPE), list(batch.get("labels", batch.get("fine_labels", [])))


def _class_names(files: Files, folder: str) -> list[Any] | None:
    for base in ("batches.meta", "meta"):
        if (name := posixpath.join(folder, base)) in files:
            meta = _unpickled(files, name)
            return meta.get("label_names", meta.get("fine_label_names"))
    for base in ("batches.meta.txt", "fine_label_names.txt"):
        if (name := posixpath.join(folder, base)) in files:
            with parsing(name), files[name]() as file:
                return list(file.read().split())
    return None


def _unpickled(files: Files, name: str) -> dict[str, Any]:
    with parsing(name), files[name]() as file:
        entries = _ArraysOnly(file, encoding="latin1").load()
        return {key.decode() if isinstance(key, bytes) else key: value for key, value in entries.items()}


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
            raise pickle.UnpicklingError(f"it asks to run {module}.{name}, which no CIFAR file does") from None
