"""Whether a saved run is the one that is asked for."""

from dataclasses import asdict
from os import PathLike
from pathlib import Path

from ..config.settings import Config
from ..data.samples import is_image_shape
from ..errors import RunError
from ..models.spec import RunSpec
from ..models.state import STEP
from ..utils.run_files import CHECKPOINT, KEPT
from .checkpoint import Checkpoint, misfit, read_checkpoint


def has_checkpoint(out: str | PathLike[str] | None) -> bool:
    return out is not None and (Path(out).expanduser() / CHECKPOINT).exists()


def saved_config(out: str | PathLike[str] | None, least_steps: int) -> Config | None:
    """The config of the run in a folder, if that has come so far. Opening the folder explains any fault."""
    if out is None:
        return None
    try:
        saved = read_checkpoint(Path(out).expanduser() / CHECKPOINT)
    except RunError:
        return None
    return saved.spec.config if saved.state[STEP] >= least_steps else None


def other_shape(saved: RunSpec, spec: RunSpec) -> str | None:
    """How the samples differ in shape, with the remedy where that is the channels."""
    if saved.shape == spec.shape:
        return None
    theirs, ours = ("×".join(map(str, each.shape)) for each in (saved, spec))
    difference, channels = f"the samples are {theirs} there and {ours} here", saved.shape[0]
    if saved.pixels and is_image_shape(saved.shape) and channels != spec.shape[0]:
        return f"{difference}, which --channels {channels} or load_images(..., channels={channels}) would convert"
    return difference


def differences(saved: Checkpoint, spec: RunSpec, data_digest: str) -> list[str]:
    theirs, ours = asdict(saved.spec.config), asdict(spec.config)
    del ours["image_size"]  # None and the side that it leads to are the same, and the data's digest covers it
    found = [f"{k} is {theirs[k]!r} there and {ours[k]!r} here" for k in ours if theirs[k] != ours[k]]
    if saved.data_digest != data_digest:
        shapes = other_shape(saved.spec, spec)
        found.append("it was trained on other data" + (f" ({shapes})" if shapes else ""))
    own = [" and ".join(each.own_networks) or "none" for each in (saved.spec, spec)]
    if own[0] != own[1]:
        found.append(f"the own networks are {own[0]} there and {own[1]} here")
    if not found and (difference := misfit(saved.state, spec)):
        found.append(difference)
    return found


def way_back(folder: Path) -> str:
    """The end of a message about a checkpoint that is damaged or missing."""
    kept = max((folder / KEPT).glob("step-*.safetensors"), default=None)
    return f". To go on from an earlier step, copy {kept} to {folder / CHECKPOINT}" if kept else ""
