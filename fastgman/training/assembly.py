"""Fitting the data, the config and any networks of the user's together."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from math import inf
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from ..config.settings import Config
from ..data.images import Reading
from ..data.labels import GivenLabels, Labels, as_labels, label_indices, load_labels
from ..data.samples import BUILT_IN_SHAPES, Samples, is_built_in_shape, load_samples
from ..data.sources import name_of
from ..engine.custom.copies import private_copies
from ..engine.custom.fitting import fit_generator
from ..engine.custom.validation import check_own_networks
from ..errors import DataError, SettingError
from ..models.spec import RunSpec
from ..models.state import Batch
from ..utils.digests import digest_of

MOST_CLASSES = 1000
_LARGEST_INPUT = 32  # lets added noise and normal latents through, but not pixels in [0, 255]


# Trainers that are given one Reading share its samples, and so one digest and one copy on a device.
_SHARED: WeakKeyDictionary[Reading, dict[object, Samples]] = WeakKeyDictionary()


def assemble(
    reading: Reading,
    config: Config,
    generator: nn.Module | None,
    discriminators: Iterable[nn.Module] | None,
    labels: GivenLabels | None,
    device: torch.device,
    new: bool = True,
) -> tuple[RunSpec, Samples]:
    """The spec and the training data of a run that is `new`, or else resumed. An own generator decides the shape."""
    if labels is not None and not config.conditional:
        raise SettingError("labels are for a conditional run; give Config(conditional=True), or leave them out")
    generator, members = private_copies(generator, discriminators)
    if members is not None:
        config = replace(config, discriminators=len(members))
    shape = None if generator is None else fit_generator(generator, config, device)
    if shape is not None and members is None and not is_built_in_shape(shape):
        raise SettingError(
            f"the generator makes samples of shape {shape}. The built-in discriminators take "
            f"{BUILT_IN_SHAPES}; for other shapes, give your own discriminators too"
        )

    shared = _SHARED.setdefault(reading, {})
    key = (config.image_size,) if shape is None else (shape, members is not None)
    if key not in shared:
        data = reading.images(config.image_size) if shape is None else load_samples(reading, shape, members is not None)
        shared[key] = Samples(data)
    samples, counts = shared[key], []
    classes: tuple[str, ...] = ()
    if config.conditional:
        found = _labels_for(reading, labels, len(samples.host))
        samples = shared.setdefault((*key, digest_of(found.indices), found.classes), Samples(samples.host, found))
        classes, counts = found.classes, found.indices.bincount(minlength=len(found.classes)).tolist()

    host = samples.host
    spec = RunSpec(config, tuple(host.shape[1:]), host.dtype == torch.uint8, generator, members, classes, tuple(counts))
    check_own_networks(spec, config, host, device, new)
    return spec, samples


def _labels_for(reading: Reading, given: GivenLabels | None, count: int) -> Labels:
    """Those that the data bring, or else the given ones."""
    name = name_of(reading.source)
    if given is None:
        if (labels := load_labels(reading)) is None:
            raise DataError(
                f"conditional=True needs labels of two or more classes, and {name} came without. Put each class in a "
                "folder of its own, save `labels` beside the images in a .npz file, or give Trainer(labels=...)"
            )
    else:
        with suppress(DataError):  # Given labels are the way round malformed ones.
            if load_labels(reading) is not None:
                raise SettingError(f"labels= is for data without labels, and {name} came with some; leave it out")
        labels = as_labels(given)
        if reading.skipped and len(labels.indices) == count + len(reading.skipped):
            places = enumerate(labels.indices.tolist())
            labels = as_labels([labels.classes[index] for place, index in places if place not in reading.skipped])
    if len(labels.classes) > MOST_CLASSES:
        raise DataError(f"a conditional run takes 2 to {MOST_CLASSES:,} classes, and these are {len(labels.classes):,}")
    return labels


def own_batch(spec: RunSpec, device: torch.device, real: Tensor | None, latents: Tensor | None, labels: Any) -> Batch:
    """A step's inputs from the user, checked: [k·M, ...] -> [k, M, ...] on the device."""
    config = spec.config
    if labels is not None and not spec.classes:
        raise SettingError("labels are for a conditional run, and this one is not")
    if spec.classes and (labels is None) != (real is None):
        raise SettingError("a step of a conditional run takes real and labels together, or neither")
    if labels is not None:
        labels, count = label_indices(spec.classes, labels), config.critic_steps * config.images_per_step
        if labels.shape != (count,):
            raise SettingError(f"labels must be one for each of the {count} real samples; got {tuple(labels.shape)}")
        labels = labels.view(config.critic_steps, -1).to(device, non_blocking=True)
    return Batch(
        _own_floats("real", real, spec.shape, spec.pixels, config, device),
        _own_floats("latents", latents, (config.latent_dim,), True, config, device),
        labels,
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
