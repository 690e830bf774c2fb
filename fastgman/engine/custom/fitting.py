"""Making the private copy of a user's network callable as a step calls it. Training and loading both do this."""

import re
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...config.settings import Config
from ...errors import SettingError
from ...models.spec import Absent, RunSpec
from ...ops.random import key_of
from ...utils.devices import CPU, deterministic_mode, seeded
from .probes import Probe, discriminator_probes, generator_probe

# How many axes of length 1 generators want after [B, latent_dim]: those of DCGAN, of sound and of volumes.
_LATENT_AXES = (2, 1, 3)
_CALLED_AS = {
    True: "must take labels, since conditional=True calls it as net(x, labels)",
    False: "is called with one input, and gets labels too only with conditional=True",
}
_LEFT_ON_THE_CPU = re.compile(r"same device|Input type \(torch\.cuda\.\w+\) and weight type \(torch\.(?!cuda)")
_OTHER_FLOATS = re.compile(r"\b(double|half|b?float16|float64)\b", re.IGNORECASE)  # as torch's errors name them


class _InputError(SettingError):
    """The module fails on its input, and the error does not say why. The input's shape is the likely cause."""


def fit_own_networks(spec: RunSpec, device: torch.device) -> None:
    """For those that are handed in to open a saved run."""
    if spec.generator is not None and not isinstance(spec.generator, Absent):
        with deterministic_mode(device):
            fit_generator(spec.generator, spec.config, device)
    if spec.discriminators:
        with deterministic_mode(device):
            fit_discriminators(spec, device)


def fit_generator(generator: nn.Module, config: Config, device: torch.device) -> tuple[int, ...]:
    """Let it take latents [B, latent_dim], and give it all its tensors. Returns the shape of one sample."""
    probe = generator_probe(generator, config, int(config.conditional), device)  # every run has a class 0
    try:
        samples = _samples(probe)
    except _InputError as refusal:
        samples = _add_latent_axes(probe, refusal)
    if samples.dtype != torch.float32:
        generator.register_forward_hook(_as_latents_dtype)
    _create_late_tensors(probe, config.seed)
    return tuple(samples.shape[1:])


def fit_discriminators(spec: RunSpec, device: torch.device) -> None:
    """Give them all their tensors."""
    for probe in discriminator_probes(spec, device):
        try:
            _create_late_tensors(probe._replace(classes=int(spec.config.conditional)), spec.config.seed)
        except _InputError as refusal:
            source = "the data and Config(image_size=...) decide" if spec.generator is None else "the generator makes"
            raise SettingError(f"{refusal}. It must take the shape that {source}") from refusal.__cause__


def output_of(probe: Probe, module: nn.Module, seed: int = 0) -> Tensor:
    """Call a copy of the probe's module, and explain a failure."""
    try:
        with seeded(seed, probe.device):
            output = module(*probe.inputs())
    except (torch.OutOfMemoryError, MemoryError):
        raise
    except Exception as error:  # the module's own code may raise anything
        raise _explained(probe, error) from error
    if not isinstance(output, Tensor):
        raise SettingError(
            f"{probe.name} must return one tensor; got {type(output).__name__}. Wrap it in a module whose forward "
            "returns only the samples or the logits"
        )
    return output


def _explained(probe: Probe, error: Exception) -> SettingError:
    if isinstance(error, TypeError) and "positional argument" in str(error):
        return SettingError(
            f"{probe.name} {_CALLED_AS[bool(probe.classes)]}: {error}. Give any further argument a default"
        )
    labels = f", with int64 labels of shape {probe.shape[:1]}" if probe.classes else ""
    failure = f"{probe.name} fails on an input of shape {probe.shape}{labels}: {type(error).__name__}: {error}"
    if _LEFT_ON_THE_CPU.search(str(error)):
        return SettingError(
            f"{failure}. It computes with weights that are not its own, which stay on the CPU; "
            "keep layers in attributes or an nn.ModuleList, and tensors in buffers"
        )
    if _OTHER_FLOATS.search(str(error)):
        return SettingError(f"{failure}. fastgman's copy has float32 weights, so its forward must keep to that type")
    return _InputError(failure)


def _samples(probe: Probe) -> Tensor:
    samples, count = output_of(probe, probe.copy()), probe.shape[0]
    if samples.shape[:1] != (count,):
        raise _InputError(f"the generator must make one sample for each of {count} latents; got {tuple(samples.shape)}")
    return samples


def _add_latent_axes(probe: Probe, refusal: SettingError) -> Tensor:
    """A hook, unlike a wrapper, leaves the module its class and its parameters' names."""
    if isinstance(probe.module, torch.jit.ScriptModule):
        remedy = "If it takes latents [B, Z, 1, 1], give the module from which it was scripted"
        raise SettingError(f"{refusal}. {remedy}") from refusal.__cause__
    failures = []
    for axes in _LATENT_AXES:
        hook = probe.module.register_forward_pre_hook(partial(_with_axes, axes))
        try:
            return _samples(probe)
        except _InputError as failure:
            hook.remove()
            failures.append(failure.__cause__ or failure)
    labels = " If it takes one-hot labels, make them in forward." if probe.classes else ""
    raise SettingError(
        f"{refusal}. With latents [B, Z, 1, 1] it fails too: {failures[0]}. Is Config(latent_dim={probe.shape[1]}) "
        f"the length that it takes?{labels}"
    ) from refusal.__cause__


def _with_axes(axes: int, _: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...] | None:
    if not inputs or inputs[0].dim() != 2:
        return None
    return inputs[0][(..., *[None] * axes)], *inputs[1:]


def _as_latents_dtype(_: nn.Module, inputs: tuple[Any, ...], samples: Tensor) -> Tensor:
    return samples.to(inputs[0].dtype) if inputs else samples


def _create_late_tensors(probe: Probe, seed: int) -> None:
    """Lazy layers, and buffers that start empty, get their tensors in a first call. A checkpoint needs them before."""
    if not _reshaped_by_a_call(probe):
        return
    with torch.no_grad():
        output_of(probe._replace(device=CPU), probe.module, key_of(seed, probe.name))
    if name := _reshaped_by_a_call(probe):
        raise SettingError(f"{probe.name} changes the shape of {name} in each call; give it a fixed shape")


def _reshaped_by_a_call(probe: Probe) -> str | None:
    called = probe.copy()
    output_of(probe, called)
    before, after = _shapes(probe.module), _shapes(called)
    return next((name for name in before | after if before.get(name) != after.get(name)), None)


def _shapes(module: nn.Module) -> dict[str, torch.Size]:
    named = (*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False))
    return {name: tensor.shape for name, tensor in named if not nn.parameter.is_lazy(tensor)}
