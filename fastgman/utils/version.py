"""fastgman's version, and those of what its results depend on."""

import platform
from contextlib import suppress
from functools import cache
from importlib import metadata

__version__ = "0.3.0"


@cache
def installed_versions() -> dict[str, str]:
    versions = {"fastgman": __version__, "python": platform.python_version()}
    for package in ("torch", "triton", "numpy", "pillow"):
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions
