"""The public sets that torchvision downloads and caches."""

from pathlib import Path
from typing import Any
from zipfile import ZipFile

from filelock import FileLock

from ..errors import DataError
from ..utils.cache import cache_folder

# Each name's torchvision class, its arguments, and where it leaves the training files.
NAMED: dict[str, tuple[str, dict[str, Any], str]] = {
    "mnist": ("MNIST", {}, "MNIST"),
    "fashion-mnist": ("FashionMNIST", {}, "FashionMNIST"),
    "cifar10": ("CIFAR10", {}, "cifar-10-batches-py"),
    "celeba": ("CelebA", {"split": "all"}, "celeba/img_align_celeba"),
}


def downloaded(name: str) -> Path:
    cache = cache_folder()
    kind, arguments, folder = NAMED[name]
    try:
        from torchvision import datasets
    except ImportError as error:
        raise DataError("downloading it needs torchvision; install fastgman's extra 'datasets'") from error
    try:
        with FileLock(cache / f"{name}.lock"):  # the ranks of a run all ask at once
            getattr(datasets, kind)(str(cache), download=True, **arguments)
            if name == "celeba":
                _finish_unpacking(cache / folder)
    except Exception as error:  # urllib, gdown and torchvision each have their own
        raise DataError(f"it cannot be downloaded into {cache}; give the path of a copy instead. {error}") from error
    return cache / folder


def _finish_unpacking(folder: Path) -> None:
    """torchvision takes CelebA for whole once its folder exists, even if the unpacking was cut short."""
    sizes = {path.name: path.stat().st_size for path in folder.iterdir()}
    if (packed := folder.with_suffix(".zip")).exists():
        with ZipFile(packed) as archive:
            for member in archive.infolist():
                if not member.is_dir() and sizes.get(Path(member.filename).name) != member.file_size:
                    archive.extract(member, folder.parent)
    elif (index := folder.with_name("list_eval_partition.txt")).exists():
        names = index.read_bytes().split()[::2]  # each line has a file and its split
        if len(sizes) < len(names):
            raise DataError(f"Only {len(sizes):,} of its {len(names):,} images are in {folder}; delete that folder")
