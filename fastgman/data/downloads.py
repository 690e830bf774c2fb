"""The public sets that torchvision downloads and caches."""

from pathlib import Path
from typing import Any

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
    except Exception as error:  # urllib, gdown and torchvision each have their own
        raise DataError(f"it cannot be downloaded into {cache}; give the path of a copy instead. {error}") from error
    return cache / folder
