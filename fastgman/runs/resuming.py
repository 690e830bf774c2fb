"""Whether a saved run is the one that is asked for."""

import warnings
from dataclasses import asdict, replace
from os import PathLike
from pathlib import Path

from ..config.settings import FORMER_DEFAULTS, Config
from ..models.spec import RunSpec
from ..utils.run_files import CHECKPOINT
from .checkpoint import Checkpoint, misfit, read_settings


def with_its_own_defaults(config: Config, out: str | PathLike[str] | None) -> Config:
    """A run that began under earlier defaults keeps them, for the settings that `config` leaves alone."""
    if out is None or (found := read_settings(Path(out).expanduser() / CHECKPOINT)) is None:
        return config
    saved, edition = found
    kept = {
        name: former
        for name, former in FORMER_DEFAULTS.get(edition, {}).items()
        if getattr(saved, name) == former and config.is_default(name)
    }
    if not kept:
        return config
    settings = ", ".join(f"{name}={value!r}" for name, value in kept.items())
    warnings.warn(f"{out} began under earlier defaults, and keeps them: {settings}", stacklevel=3)
    return replace(config, **kept)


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
