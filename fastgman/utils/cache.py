"""Where downloads and trained classifiers are kept."""

import os
from pathlib import Path


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "fastgman")
    return Path(os.environ.get("FASTGMAN_CACHE") or default).expanduser()
