"""Opening a saved run."""

from collections.abc import Iterable
from dataclasses import replace
from os import PathLike
from typing import Any

import torch
from torch import nn

from ..engine.custom.copies import private_copies
from ..engine.custom.fitting import fit_own_networks
from ..errors import RunError, SettingError
from ..utils.devices import choose_device
from ..utils.run_files import KEPT
from .checkpoint import checkpoint_at, misfit, read_checkpoint
from .run import Run


def load(
    path: str | PathLike[str],
    *,
    generator: nn.Module | None = None,
    discriminators: Iterable[nn.Module] | None = None,
    device: str | torch.device | None = None,
) -> Run:
    """Open a run from its folder or its checkpoint file. It samples on `device`: by default CUDA when present.

    A checkpoint holds no code, so a run's own networks are handed in again. Copies of them get the saved weights.
    """
    file = checkpoint_at(path)
    spec, data_digest, state, *_ = read_checkpoint(file)
    copies = zip(("generator", "discriminators"), private_copies(generator, discriminators), strict=True)
    given: dict[str, Any] = {name: network for name, network in copies if network is not None}
    for name in given.keys() - spec.own_networks.keys():
        raise RunError(f"{path} was trained with the built-in {name}; open it without {name}=")
    spec = replace(spec, **given)
    device = choose_device(device)
    try:
        fit_own_networks(spec, device)
    except SettingError as error:
        raise RunError(f"{path} was trained with other networks: {error}") from error
    if given and (difference := misfit(state, spec)):
        raise RunError(f"{path} was trained with other networks: {difference}")
    run, folder = Run(spec, state, device, data_digest), file.absolute().parent
    run.folder = folder.parent if folder.name == KEPT and file.name.startswith("step-") else folder
    return run
