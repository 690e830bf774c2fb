"""Taking in users' own networks: private copies, tried once so that a misfit is refused before the first step."""

from collections.abc import Callable, Iterable
from contextlib import suppress

import torch
from torch import Tensor, nn

from ...config.settings import Config
from ...errors import SettingError
from ...models.networks import copy_of
from ...models.state import weights_of
from ...utils.devices import seeded

_RESHAPES = ("View", "Squeeze", "Unsqueeze", "Reshape", "UnsafeView", "Select")


def private_copies(
    generator: nn.Module | None, discriminators: Iterable[nn.Module] | None
) -> tuple[nn.Module | None, nn.ModuleList | None]:
    """Float32 copies on the CPU."""
    members = None if discriminators is None else _as_list(discriminators)
    if generator is not None and not isinstance(generator, nn.Module):
        raise SettingError(f"generator must be a torch.nn.Module; got {type(generator).__name__}")
    if generator is not None and members is not None and set(generator.parameters()) & set(members.parameters()):
        raise SettingError("the generator and the discriminators must not share parameters")
    for name, module in (("generator", generator), ("discriminators", members)):
        if module is not None and not weights_of(module):
            raise SettingError(f"{name} must have parameters to train")
        if module is not None and any(map(nn.parameter.is_lazy, module.parameters())):
            raise SettingError(f"{name} has lazy layers with no shape yet; run a batch through it first")
    return (
        None if generator is None else _for_training(copy_of(generator)),
        None if members is None else nn.ModuleList(map(_for_training, copy_of(members))),
    )


def _for_training(module: nn.Module) -> nn.Module:
    """A module that is already training keeps its parts' modes, such as that of a frozen batch norm."""
    plain = getattr(module, "_orig_mod", module).cpu().float()  # a compiled one takes no second backward pass
    return plain if plain.training else plain.train()


def _as_list(discriminators: Iterable[nn.Module]) -> nn.ModuleList:
    if isinstance(discriminators, nn.Module) and not isinstance(discriminators, nn.ModuleList):
        discriminators = [discriminators]  # a lone Sequential would otherwise be read as a list of its layers
    members = list(discriminators) if isinstance(discriminators, Iterable) else []
    if not members or not all(isinstance(member, nn.Module) for member in members):
        raise SettingError("discriminators must be a list of torch.nn.Module; Config(discriminators=N) takes a number")
    if len(set(map(id, members))) < len(members):
        raise SettingError("discriminators holds the same module twice; build each one separately")
    return nn.ModuleList(members)


def try_generator(generator: nn.Module, config: Config, device: torch.device) -> tuple[int, ...]:
    """Returns the shape of one sample."""
    count = config.images_per_step
    samples = _try("the generator", generator, (count, config.latent_dim), device)
    if samples.shape[:1] != (count,):
        raise SettingError(
            f"the generator must make one sample for each of {count} latents; got {tuple(samples.shape)}"
        )
    return tuple(samples.shape[1:])


def try_discriminators(members: nn.ModuleList, config: Config, shape: tuple[int, ...], device: torch.device) -> None:
    for index, member in enumerate(members):
        name = f"discriminator {index}"
        logits = _try(name, member, (config.batch_size, *shape), device)
        if logits.numel() != config.batch_size:
            got = f"{tuple(logits.shape)} for a batch of {config.batch_size}"
            raise SettingError(f"{name} must give one logit for each sample; got {got}")
        node = logits.grad_fn
        while node and node.name().startswith(_RESHAPES):
            node = node.next_functions[0][0]
        if node and node.name().startswith("Sigmoid"):
            raise SettingError(f"{name} ends in a sigmoid, and must give logits; remove the sigmoid")


def _try(name: str, module: nn.Module, shape: tuple[int, ...], device: torch.device) -> Tensor:
    """Run a throwaway copy. Leaves the module channels-last, which is faster, unless its own code cannot take that."""

    def run(arrange: Callable[[nn.Module], nn.Module]) -> Tensor:
        with seeded(0, device):
            return arrange(copy_of(module)).to(device)(torch.rand(shape, device=device))

    try:
        output = run(lambda copy: copy)
    except Exception as error:
        raise SettingError(f"{name} fails on an input of shape {shape}: {type(error).__name__}: {error}") from error
    if not isinstance(output, Tensor):
        raise SettingError(f"{name} must return a tensor; got {type(output).__name__}")
    with suppress(RuntimeError):  # such as a view() that needs NCHW
        run(_channels_last)
        _channels_last(module)
    return output


def _channels_last(module: nn.Module) -> nn.Module:
    for layer in module.modules():
        if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d):
            for weight in layer.parameters():
                if weight.dim() == 4:
                    weight.data = weight.data.to(memory_format=torch.channels_last)
    return module
