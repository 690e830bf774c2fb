"""The warnings and errors that all readers share."""

import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from importlib import import_module
from itertools import islice
from typing import Any

from ..errors import DataError


def warn_passed_over(names: Collection[str]) -> None:
    """Name files that hold images, or may, and are not part of the set."""
    if names:
        warnings.warn(f"the images do not include what is in {listed(names)}", stacklevel=2)


def listed(names: Collection[str], most: int = 5) -> str:
    """The first few names, for a message."""
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return readable(", ".join(islice(names, most))) + more


def readable(name: str) -> str:
    """Text that can be printed and saved. Bytes of a file's name that are not UTF-8 are spelled out, as in \\xe9."""
    return name.encode(errors="surrogateescape").decode(errors="backslashreplace")


@contextmanager
def parsing(name: str) -> Iterator[None]:
    """Turn a parser's own errors for a damaged file into a DataError. It also decorates functions."""
    try:
        yield
    except (DataError, Warning):
        raise
    except Exception as error:
        raise DataError(f"{name} cannot be read: {error}") from error


def optional_module(module: str, extra: str) -> Any:
    """Import a library that only one format needs."""
    try:
        return import_module(module)
    except ImportError as error:
        raise DataError(f"reading it needs {module.partition('.')[0]}; install fastgman's extra '{extra}'") from error
