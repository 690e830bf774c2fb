"""Fitting the data, the config and any networks of the user's together."""

from collections.abc import Iterable
from dataclasses import replace
from math import inf

import torch
from torch import Tensor, nn

from ..config.settings import Config
from ..data.images import Reading
from ..data.samples import BUILT_IN_SHAPES, Samples, is_built_in_shape, load_samples
from ..data.sources import Source
from ..engine.custom.copies import private_copies
from ..engine.custom.fitting import fit_generator
from ..engine.custom.validation import check_own_networks
from ..errors import SettingError
from ..models.spec import RunSpec

_LARGEST_INPUT = 32  # lets added noise and normal latents through, but not pixels in [0, 255]


def assemble(
    source: Source | Reading | Samples,
    config: Config,
    generator: nn.Module | None,
    discriminators: Iterable[nn.Module] | None,
    device: torch.device,
    progress: bool = False,
) -> tuple[RunSpec, Samples]:
    """The architecture, and the training data. An own generator decides the samples' shape."""
    if isinstance(source, Samples):  # from a sweep, whose networks are built in
        return RunSpec(config, tuple(source.host.shape[1:])), source
    generator, members = private_copies(generator, discriminators)
    if members is not None:
        config = replace(config, discriminators=len(members))
    if generator is None:
        data = Reading.of(source, progress).images(config.image_size)
    else:
        shape = fit_generator(generator, config, device)
        if members is None and not is_built_in_shape(shape):
            raise SettingError(
                f"the generator makes samples of shape {shape}. The built-in discriminators take "
                f"{BUILT_IN_SHAPES}; for other shapes, give your own discriminators too"
            )
        data = load_samples(Reading.of(source, progress), shape, members is not None)
    spec = RunSpec(config, tuple(data.shape[1:]), data.dtype == torch.uint8, generator, members)
    check_own_networks(spec, config, data, device)
    return spec, Samples(data)


def own_batch(
    name: str, tensor: Tensor | None, each: tuple[int, ...], bounded: bool, config: Config, device: torch.device
) -> Tensor | None:
    """A step's input from the user, checked: [k·M, ...] -> [k, M, ...] on the device."""
    if tensor is None:
        return None
    turns = config.critic_steps
    shape = (turns * config.images_per_step, *each)
    if not isinstance(tensor, Tensor) or not tensor.is_floating_point() or tensor.shape != shape:
        got = f"{tensor.dtype} of shape {tuple(tensor.shape)}" if isinstance(tensor, Tensor) else type(tensor).__name__
        why = f", which is a batch for each of {turns} critic steps" if turns > 1 else ""
        raise SettingError(f"{name} must be a floating-point tensor of shape {shape}{why}; got {got}")
    # Looking at values on a GPU would wait for it, so only those on the host are checked.
    if tensor.is_cpu and not (peak := float(tensor.detach().abs().max())) < (_LARGEST_INPUT if bounded else inf):
        raise SettingError(f"{name} must be finite{' and scaled to about [-1, 1]' * bounded}; it reaches {peak:g}")
    return tensor.detach().to(device, torch.float32, copy=tensor.is_inference()).unflatten(0, (turns, -1))
