"""Fitting the data, the config and any networks of the user's together."""

from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor, nn

from .architecture import Architecture
from .config import Config
from .data.images import load_images
from .data.samples import BUILT_IN_SHAPES, is_built_in_shape, load_samples
from .data.sources import Source
from .errors import SettingError
from .own_modules import private_copies, try_discriminators, try_generator


def assemble(
    source: Source,
    config: Config,
    generator: nn.Module | None,
    discriminators: Iterable[nn.Module] | None,
    device: torch.device,
    progress: bool = False,
) -> tuple[Architecture, Tensor]:
    """The architecture, and the training data [n, ...] on the CPU. An own generator decides the samples' shape."""
    generator, members = private_copies(generator, discriminators)
    if members is not None:
        config = replace(config, discriminators=len(members))
    if generator is None:
        data = load_images(source, config.image_size, progress=progress)
    else:
        shape = try_generator(generator, config, device)
        if members is None and not is_built_in_shape(shape):
            raise SettingError(
                f"the generator makes samples of shape {shape}. The built-in discriminators take "
                f"{BUILT_IN_SHAPES}; for other shapes, give your own discriminators too"
            )
        data = load_samples(source, shape, members is not None, progress)
    shape = tuple(data.shape[1:])
    if members is not None:
        try_discriminators(members, config, shape, device)
    return Architecture(config, shape, data.dtype == torch.uint8, generator, members), data
