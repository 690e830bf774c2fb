"""The checkpoint: one safetensors file that holds a run's state, with its description as metadata."""

import json
from contextlib import suppress
from dataclasses import asdict
from hashlib import sha256
from os import PathLike
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from safetensors import SafetensorError
from safetensors.torch import load, save

from ..config.settings import Config
from ..errors import RunError
from ..models.spec import Absent, RunSpec
from ..models.state import ADAM_MEAN, ADAM_SQUARE, AVERAGE, State, initial_state
from ..utils.digests import digest_of
from ..utils.files import replacing
from ..utils.run_files import CHECKPOINT
from ..utils.version import __version__

FORMAT, FORMAT_VERSION = "fastgman", 2
_LONGEST_HEADER = 10**8  # bytes, as in safetensors


class Checkpoint(NamedTuple):
    spec: RunSpec
    data_digest: str  # of the training images
    state: State
    seconds: float = 0.0  # spent in training steps
    plan: dict[str, Any] | None = None  # which ops ran as kernels


def _checksum(state: State, metadata: dict[str, str]) -> str:
    described = {key: value for key, value in metadata.items() if key != "sha256"}
    tensors = digest_of(*(state[name] for name in sorted(state)))
    return sha256((json.dumps(described, sort_keys=True) + tensors).encode()).hexdigest()


def write_checkpoint(checkpoint: Checkpoint, path: Path) -> None:
    spec, state = checkpoint.spec, checkpoint.state
    metadata = {
        "format": FORMAT,
        "format_version": str(FORMAT_VERSION),
        "fastgman_version": __version__,
        "config": json.dumps(asdict(spec.config)),
        "sample_shape": json.dumps(spec.shape),
        "pixels": json.dumps(spec.pixels),
        "own_networks": json.dumps(list(spec.own_networks)),
        "classes": json.dumps(spec.classes),
        "class_counts": json.dumps(spec.class_counts),
        "data_sha256": checkpoint.data_digest,
        "seconds": f"{checkpoint.seconds:.3f}",
        "plan": json.dumps(checkpoint.plan),
    }
    with replacing(path) as file:
        file.write(save(state, metadata | {"sha256": _checksum(state, metadata)}))


def checkpoint_at(path: str | PathLike[str]) -> Path:
    """The file that a run's folder, or a checkpoint's own path, stands for."""
    path = Path(path).expanduser()
    file = path / CHECKPOINT if path.is_dir() else path
    if not file.exists():
        raise RunError(f"there is no run at {path}: {file} does not exist")
    return file


def read_checkpoint(path: Path) -> Checkpoint:
    """In the spec, any networks of the user's are Absent."""
    try:
        with path.open("rb") as file:  # safetensors' own opener takes only paths in UTF-8
            metadata = _metadata(file)
            _check_format(metadata, path)
            file.seek(0)
            state = load(file.read())
        if _checksum(state, metadata) != metadata["sha256"]:
            raise ValueError("it does not match its checksum")
        spec = _spec_in(metadata)
        if difference := misfit(state, spec):
            raise ValueError(f"its tensors do not fit its config: {difference}")
        plan, seconds = json.loads(metadata.get("plan", "null")), float(metadata["seconds"])
        return Checkpoint(spec, metadata["data_sha256"], state, seconds, plan)
    except OSError as error:
        raise RunError(f"{path} cannot be read: {error}") from error
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise RunError(f"{path} is damaged, or is not a checkpoint: {error}") from error


def stated_checksum(path: Path) -> str:
    """The one in the header, which is quick to read. A damaged file has an empty one."""
    with path.open("rb") as file, suppress(KeyError, TypeError, ValueError):
        return _metadata(file)["sha256"]
    return ""


def _spec_in(metadata: dict[str, str]) -> RunSpec:
    """Format 1 has no classes, and its config lacks the later settings, whose defaults mean what it did."""
    own: dict[str, Any] = {name: Absent() for name in json.loads(metadata["own_networks"])}
    return RunSpec(
        Config.from_saved(json.loads(metadata["config"])),
        tuple(json.loads(metadata["sample_shape"])),
        json.loads(metadata["pixels"]),
        classes=tuple(json.loads(metadata.get("classes", "[]"))),
        class_counts=tuple(json.loads(metadata.get("class_counts", "[]"))),
        **own,
    )


def _metadata(file: BinaryIO) -> dict[str, str]:
    """A safetensors file starts with the length of a header in JSON."""
    length = int.from_bytes(file.read(8), "little")
    if length > _LONGEST_HEADER or not isinstance(header := json.loads(file.read(length)), dict):
        raise ValueError("it has no safetensors header")
    return dict(header.get("__metadata__") or {})


def _check_format(metadata: dict[str, str], path: Path) -> None:
    if metadata.get("format") != FORMAT:
        raise RunError(f"{path} is a safetensors file, but not a fastgman checkpoint")
    if (version := int(metadata["format_version"])) > FORMAT_VERSION:
        raise RunError(f"{path} has format {version}, and this fastgman reads up to {FORMAT_VERSION}; upgrade fastgman")


def misfit(state: State, spec: RunSpec) -> str | None:
    """The first tensor whose shape in the state is not what the networks need. Absent networks fit anything."""
    absent = tuple(
        f"{prefix}{name}."
        for name, network in spec.own_networks.items()
        for prefix in ("", AVERAGE, ADAM_MEAN, ADAM_SQUARE)
        if isinstance(network, Absent)
    )
    saved, needed = ({name: tuple(t.shape) for name, t in each.items()} for each in (state, initial_state(spec)))
    for name in sorted(saved | needed, key=len):
        if not name.startswith(absent) and saved.get(name) != needed.get(name):
            return f"{name} is {saved.get(name, 'missing')} there and {needed.get(name, 'missing')} here"
    return None
