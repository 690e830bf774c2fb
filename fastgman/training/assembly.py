"""Fitting the data, the config and any networks of the user's together."""

from collections.abc import Iterable
from dataclasses import replace
from math import inf
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from ..config.settings import Config
from ..data.images import Reading
from ..data.samples import BUILT_IN_SHAPES, Samples, is_built_in_shape, load_samples
from ..engine.custom.copies import private_copies
from ..engine.custom.fitting import fit_generator
from ..engine.custom.validation import check_own_networks
from ..errors import SettingError
from ..models.spec import RunSpec
from ..models.state import Batch

_LARGEST_INPUT = 32  # lets added noise and normal latents through, but not pixels in [0, 255]


# Trainers that are given one Reading share its samples, and so one digest and one copy on a device.
_SHARED: WeakKeyDictionary[Reading, dict[object, Samples]] = WeakKeyDictionary()


def assemble(
    reading: Reading,
    config: Config,
    generator: nn.Module | None,
    discriminators: Iterable[nn.Module] | None,
    device: torch.device,
) -> tuple[RunSpec, Samples]:
    """The run's spec, and its training data. An own generator decides the samples' shape."""
    generator, members = private_copies(generator, discriminators)
    if members is not None:
        config = replace(config, discriminators=len(members))
    shape = None if generator is None else fit_generator(generator, config, device)
    if shape is not None and members is None and not is_built_in_shape(shape):
        raise SettingError(
            f"the generator makes samples of shape {shape}. The built-in discriminators take "
            f"{BUILT_IN_SHAPES}; for other shapes, give your own discriminators too"
        )
    shared, key = _SHARED.setdefault(reading, {}), (config.image_size, shape, shape is not None and members is not None)
    if key not in shared:
        data = reading.images(config.image_size) if shape is None else load_samples(reading, shape, members is not None)
        shared[key] = Samples(data)
    samples = shared[key]
    spec = RunSpec(config, tuple(samples.host.shape[1:]), samples.host.dtype == torch.uint8, generator, members)
    check_own_networks(spec, config, samples.host, device)
    return spec, samples


def own_batch(spec: RunSpec, device: torch.device, real: Tensor | None, latents: Tensor | None) -> Batch:
    """A step's inputs from the user, checked: [k·M, ...] -> [k, M, ...] on the device."""
    config = spec.config
    return Batch(
        _own_floats("real", real, spec.shape, spec.pixels, config, device),
        _own_floats("latents", latents, (config.latent_dim,), True, config, device),
    )


def _own_floats(
    name: str, tensor: Tensor | None, each: tuple[int, ...], bounded: bool, config: Config, device: torch.device
) -> Tensor | None:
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
