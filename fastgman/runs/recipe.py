"""How a run was started, kept in its folder so that resuming and evaluating it need nothing retyped.

It stays out of the checkpoint, which people pass on, because it holds paths of this machine.
"""

import json
from os import PathLike
from pathlib import Path
from typing import Any

from ..data.images import Reading
from ..data.sources import is_name
from ..errors import DataError, RunError
from ..utils.run_files import RECIPE
from .run import Run

Recipe = dict[str, Any]


def read_recipe(folder: Path) -> Recipe:
    """It is empty for a folder from before 0.3.0."""
    path = folder / RECIPE
    try:
        recipe = json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}
    except (OSError, ValueError) as error:
        raise RunError(f"{path} cannot be read ({error}); mend it, or move it away") from error
    if not isinstance(recipe, dict) or "data_sha256" not in recipe:
        raise RunError(f"{path} is not a file that fastgman wrote; move it away")
    return recipe


def described(reading: Reading) -> dict[str, Any] | None:
    """The keywords that build this Reading again in any directory, or None if its source exists only in memory."""
    source = reading.source
    if not isinstance(source, str | PathLike | None):
        return None
    if source is not None and not is_name(source):
        source = str(Path(source).expanduser().absolute())
    return {"source": source} | {name: getattr(reading, name) for name in ("channels", "skip_bad", "value_range")}


def data_of(run: Run, progress: bool = False) -> Reading:
    """The data that a run was trained on, to be read as they were then."""
    if run.reading:
        return run.reading
    recipe = read_recipe(run.folder) if run.folder else {}
    if not recipe.get("data") or recipe["data_sha256"] != run.data_digest:
        raise DataError(
            f"{run.folder or 'this run'} does not record where its data are, as when they were an array or it was "
            "saved before 0.3.0; give the data (--data)"
        )
    source = recipe["data"]["source"]
    if source and Path(source).is_absolute() and not Path(source).exists():
        raise DataError(f"{run.folder} was trained on {source}, which is no longer there; give the data (--data)")
    return Reading(**recipe["data"], progress=progress)
