"""The checkpoint: one safetensors file that holds a run's state, with its description as metadata."""

import json
from dataclasses import asdict
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from ..architecture import Architecture
from ..config import Config
from ..errors import RunError
from ..state import State, initial_state
from ..version import __version__
from .files import replacing

FORMAT, FORMAT_VERSION = "fastgman", 1


class Checkpoint(NamedTuple):
    architecture: Architecture
    data_digest: str  # of the training images
    state: State


def digest_of(*tensors: Tensor) -> str:
    """SHA-256 of the bytes of contiguous CPU tensors."""
    digest = sha256()
    for tensor in tensors:
        digest.update(tensor.numpy().data)
    return digest.hexdigest()


def _state_digest(state: State) -> str:
    return digest_of(*(state[name] for name in sorted(state)))


def write_checkpoint(checkpoint: Checkpoint, path: Path) -> None:
    architecture, state = checkpoint.architecture, checkpoint.state
    metadata = {
        "format": FORMAT,
        "format_version": str(FORMAT_VERSION),
        "fastgman_version": __version__,
        "config": json.dumps(asdict(architecture.config)),
        "image_shape": json.dumps([architecture.channels, architecture.side, architecture.side]),
        "data_sha256": checkpoint.data_digest,
        "state_sha256": _state_digest(state),
    }
    with replacing(path) as file:
        file.write(save(state, metadata))


def read_checkpoint(path: Path) -> Checkpoint:
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            _check_format(metadata, path)
            # Cloned, because the tensors would otherwise keep the file mapped.
            state = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118 (not a dict)
        if _state_digest(state) != metadata["state_sha256"]:
            raise ValueError("its tensors do not match their checksum")
        channels, side, _ = json.loads(metadata["image_shape"])
        architecture = Architecture(Config(**json.loads(metadata["config"])), channels, side)
        if _shapes(state) != _shapes(initial_state(architecture)):
            raise ValueError("its tensors do not fit its config")
        return Checkpoint(architecture, metadata["data_sha256"], state)
    except OSError as error:
        raise RunError(f"{path} cannot be read: {error}") from error
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise RunError(f"{path} is damaged, or is not a checkpoint: {error}") from error


def _check_format(metadata: dict[str, str], path: Path) -> None:
    if metadata.get("format") != FORMAT:
        raise RunError(f"{path} is a safetensors file, but not a fastgman checkpoint")
    if (version := int(metadata["format_version"])) > FORMAT_VERSION:
        raise RunError(f"{path} has format {version}, and this fastgman reads up to {FORMAT_VERSION}; upgrade fastgman")


def _shapes(state: State) -> dict[str, tuple[int, ...]]:
    return {name: tuple(tensor.shape) for name, tensor in state.items()}
