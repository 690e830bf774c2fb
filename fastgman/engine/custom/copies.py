"""The private copies of users' own networks, which are all that a run touches."""

from collections.abc import Iterable

import torch
from torch import nn

from ...errors import SettingError
from ...models.networks import copy_of
from ...models.state import weights_of
from ...utils.devices import CPU


def private_copies(
    generator: nn.Module | None, discriminators: Iterable[nn.Module] | None
) -> tuple[nn.Module | None, nn.ModuleList | None]:
    """Contiguous float32 copies on the CPU."""
    members = None if discriminators is None else _as_list(discriminators)
    if generator is not None and not isinstance(generator, nn.Module):
        raise SettingError(f"generator must be a torch.nn.Module; got {type(generator).__name__}")
    if generator is not None and members is not None and set(generator.parameters()) & set(members.parameters()):
        raise SettingError("the generator and the discriminators must not share parameters")
    # The discriminators are copied together, so that what they share stays shared.
    return (
        None if generator is None else _for_training(_copied("generator", _unwrapped(generator))),
        None if members is None else nn.ModuleList(map(_for_training, _copied("discriminators", members).children())),
    )


def _as_list(discriminators: Iterable[nn.Module]) -> nn.ModuleList:
    if hasattr(discriminators, "to_modules"):
        raise SettingError("a DiscriminatorBank is for a loop of your own; give discriminators=bank.to_modules()")
    if isinstance(discriminators, nn.Module) and not isinstance(discriminators, nn.ModuleList):
        discriminators = [discriminators]  # a lone Sequential would otherwise be read as a list of its layers
    members = list(discriminators) if isinstance(discriminators, Iterable) else []
    if not members or not all(isinstance(member, nn.Module) for member in members):
        raise SettingError("discriminators must be a list of torch.nn.Module; Config(discriminators=N) takes a number")
    members = [_unwrapped(member) for member in members]
    if len(set(map(id, members))) < len(members):
        raise SettingError("discriminators holds the same module twice; build each one separately")
    return nn.ModuleList(members)


def _unwrapped(module: nn.Module) -> nn.Module:
    """The module inside the wrappers of torch.compile and DistributedDataParallel."""
    module = getattr(module, "_orig_mod", module)
    return _unwrapped(module.module) if isinstance(module, nn.parallel.DistributedDataParallel) else module


def _copied(name: str, module: nn.Module) -> nn.Module:
    if not weights_of(module):
        raise SettingError(f"{name} must have parameters to train")
    for part, tensor in (*module.named_parameters(), *module.named_buffers()):
        if tensor.is_complex() or tensor.layout != torch.strided or tensor.is_meta:
            raise SettingError(
                f"{name}.{part} must be a dense tensor of real values; keep it as one, and convert it in forward "
                "with torch.view_as_complex or to_sparse"
            )
    try:
        copy = copy_of(module, CPU, torch.float32)
    except Exception as error:  # a module's attributes may raise anything
        raise SettingError(
            f"fastgman trains a copy, and {name} cannot be copied: {type(error).__name__}: {error}. Take what "
            "copy.deepcopy refuses, such as an open file or a lock, out of the module"
        ) from error
    for weight in copy.parameters():
        if not nn.parameter.is_lazy(weight):
            weight.data = weight.data.clone(memory_format=torch.contiguous_format)
    return copy


def _for_training(module: nn.Module) -> nn.Module:
    """A module that is already training keeps its parts' modes, such as that of a frozen batch norm."""
    for part in module.modules():
        if isinstance(part, nn.DataParallel):
            part.device_ids = []  # as on a machine without GPUs, it then just calls its module
    if not module.training:
        module.train()  # an override may return nothing
    return module
