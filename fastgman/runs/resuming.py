"""Whether a saved run is the one that is asked for."""

from contextlib import suppress
from dataclasses import asdict
from os import PathLike
from pathlib import Path

from ..config.settings import Config
from ..errors import RunError
from ..models.spec import RunSpec
from ..models.state import STEP
from ..utils.run_files import CHECKPOINT
from .checkpoint import Checkpoint, misfit, read_checkpoint


def saved_config(out: str | PathLike[str] | None) -> Config | None:
    """The config of the run in a folder, if that has taken a step. Opening the folder explains any fault."""
    with suppress(RunError):
        if out is not None and (saved := read_checkpoint(Path(out).expanduser() / CHECKPOINT)).state[STEP] > 0:
            return saved.spec.config
    return None


def differences(saved: Checkpoint, spec: RunSpec, data_digest: str) -> list[str]:
    theirs, ours = asdict(saved.spec.config), asdict(spec.config)
    del ours["image_size"]  # None and the side that it leads to are the same, and the data's digest covers it
    found = [f"{k} is {theirs[k]!r} there and {ours[k]!r} here" for k in ours if theirs[k] != ours[k]]
    if saved.data_digest != data_digest:
        found.append("it was trained on other data")
    own = [" and ".join(each.own_networks) or "none" for each in (saved.spec, spec)]
    if own[0] != own[1]:
        found.append(f"the own networks are {own[0]} there and {own[1]} here")
    if not found and (difference := misfit(saved.state, spec)):
        found.append(difference)
    return found
