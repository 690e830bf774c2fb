"""Telling what kind of thing the user has handed in."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar
from zipfile import ZipFile

import numpy as np
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset

from ..errors import DataError
from ..utils.run_files import CHECKPOINT
from . import array_files, listings
from .downloads import NAMED, downloaded
from .torch_datasets import Items, as_numpy, is_dataset

Source = str | PathLike[str] | np.ndarray | Tensor | Dataset | None
Item = listings.Opener | Image.Image | np.ndarray
# One array, or named items that can be gone through twice. A dataset's item that fails comes as its error.
Contents = np.ndarray | Iterable[tuple[str, Item | Exception]]

DIGITS = Path(__file__).with_name("digits.npz")  # 5,000 MNIST digits; digits.txt has their credit and terms

Result = TypeVar("Result")


def name_of(source: Source) -> str:
    return "the demo digits" if source is None else str(source) if isinstance(source, str | PathLike) else "the data"


@contextmanager
def contents_of(source: Any) -> Iterator[Contents]:
    """Any DataError in the block gets the source's name in front."""
    try:
        with ExitStack() as stack:
            if source is None or isinstance(source, str | PathLike):
                yield _at(path_of(source), stack)
            elif isinstance(source, np.ndarray | Tensor):
                yield as_numpy(source) if isinstance(source, Tensor) else source
            elif is_dataset(source):
                yield Items(source)
            else:
                raise DataError(
                    f"images come as a path, an array, a tensor or a Dataset, not as {type(source).__name__}"
                )
    except DataError as error:
        raise DataError(f"{name_of(source)}: {error}") from error.__cause__


def is_name(source: Any) -> bool:
    """Whether it names a set to download, and not a path. A run's folder of that name does not count."""
    named = isinstance(source, str) and source in (*NAMED, "demo")
    return named and (not Path(source).exists() or Path(source, CHECKPOINT).exists())


def path_of(source: str | PathLike[str] | None) -> Path:
    path = DIGITS if source is None else Path(source).expanduser()
    if is_name(source):
        return DIGITS if source == "demo" else downloaded(str(source))
    if source != "" and path.exists():
        return path
    raise DataError(f"there is no such file or folder, and it is none of the names {', '.join(NAMED)} and demo")


def _at(path: Path, stack: ExitStack) -> Contents:
    suffix = path.suffix.lower()
    if path.is_dir():
        if idx := array_files.find_idx(path):
            return read_with(array_files.read_idx, idx)
        if batches := array_files.find_cifar(path):
            return np.concatenate([read_with(array_files.read_cifar_batch, batch)[0] for batch in batches])
        files = read_with(listings.in_folder, path)
    elif suffix == ".zip":
        files = listings.in_zip(stack.enter_context(read_with(ZipFile, path)))
    elif suffix in listings.SUFFIXES:
        files = [(path.name, lambda: path.open("rb"))]
    else:
        return read_with(array_files.read_numpy if suffix in (".npy", ".npz") else array_files.read_idx, path)
    if not files:
        raise DataError(f"it holds no images; give {array_files.FORMATS}")
    return files


def read_with(reader: Callable[[Path], Result], path: Path) -> Result:
    try:
        return reader(path)
    except DataError:
        raise
    except Exception as error:  # each parser has its own errors for a damaged file
        raise DataError(f"{path.name} cannot be read: {error}") from error
