"""Telling what kind of thing the user has handed in."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import Dataset

from ..errors import DataError
from .contents import Contents, Files
from .downloads import NAMED, downloaded
from .folders import contents_of_file, contents_of_files
from .formats import idx
from .listings import in_folder, is_run_folder
from .messages import readable
from .torch_datasets import as_numpy, contents_of_dataset, is_dataset

Source = str | PathLike[str] | np.ndarray | Tensor | Dataset | None

DIGITS = Path(__file__).with_name("digits.npz")  # 5,000 MNIST digits; digits.txt has their credit and terms


def name_of(source: Source) -> str:
    if source is None:
        return "the demo digits"
    return readable(str(source)) if isinstance(source, str | PathLike) else "the data"


@contextmanager
def contents_of(source: Any) -> Iterator[Contents]:
    """They can be read only inside the block. Any DataError there gets the source's name in front."""
    try:
        with ExitStack() as stack:
            if source is None or isinstance(source, str | PathLike):
                yield _at(path_of(source), stack)
            elif isinstance(source, np.ndarray | Tensor):
                yield Contents(lambda: as_numpy(source) if isinstance(source, Tensor) else source)
            elif is_dataset(source):
                yield contents_of_dataset(source)
            else:
                kind = type(source).__name__
                raise DataError(f"images come as a path, an array, a tensor or a Dataset, not as {kind}")
    except DataError as error:
        raise DataError(f"{name_of(source)}: {readable(str(error))}") from error.__cause__


def is_name(source: Any) -> bool:
    """Whether it names a set to download, and not a path. A run's folder of that name does not count."""
    named = isinstance(source, str) and source in (*NAMED, "demo")
    return named and (not Path(source).exists() or is_run_folder(Path(source)))


def path_of(source: str | PathLike[str] | None) -> Path:
    path = DIGITS if source is None else Path(source).expanduser()
    if is_name(source):
        return DIGITS if source == "demo" else downloaded(str(source))
    if source != "" and path.exists():
        return path
    raise DataError(f"there is no such file or folder, and it is none of the names {', '.join(NAMED)} and demo")


def _at(path: Path, stack: ExitStack) -> Contents:
    if path.is_dir():
        return contents_of_files(in_folder(path), stack)
    paths = [path, *map(path.with_name, idx.labels_names(path.name))]
    files: Files = {each.name: partial(each.open, "rb") for each in paths if each.exists()}  # type: ignore[misc]
    contents = contents_of_file(path.name, files[path.name], stack)
    return idx.contents_of(files, path.name) if contents.count == 0 and idx.is_idx(files, path.name) else contents
