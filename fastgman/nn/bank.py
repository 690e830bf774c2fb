"""DiscriminatorBank, and its conversion to and from plain modules."""

from collections.abc import Iterable, Sequence
from math import isqrt
from typing import Any, Self

import torch
from torch import Tensor

from ..config.rules import check_names
from ..config.settings import Config
from ..data.samples import BUILT_IN_SHAPES, is_built_in_shape
from ..errors import SettingError
from ..models.layers import Layer, rounded_rate
from ..models.networks import built_in_discriminators, discriminator
from ..models.spec import RunSpec
from .stack_module import StackModule

_SETTINGS = ("discriminators", "width", "min_width", "diverse", "dropout", "slope", "init")


class DiscriminatorBank(torch.nn.Module):
    """N convolutional discriminators, run as grouped convolutions with one backward pass.

    Maps images [B, C, H, W], which all of them see, or [N, B, C, H, W], a batch for each, to logits [N, B]. Like any
    module it draws its first weights and its dropout from torch's generator, and follows autocast.

    Args:
        image_shape: (C, H, W).
        config: gives `discriminators`, `width`, `min_width`, `diverse`, `dropout`, `slope` and `init`; by default
            `Config()`.
        settings: any of those, in place of the config's.
    """

    def __init__(self, image_shape: Sequence[int], config: Config | None = None, **settings: Any) -> None:
        super().__init__()
        if not isinstance(image_shape, Sequence) or not is_built_in_shape(tuple(image_shape)):
            raise SettingError(f"image_shape must be {BUILT_IN_SHAPES}; got {image_shape!r}")
        if not isinstance(config, Config | None):
            raise SettingError(f"config must be a fastgman.Config; got {type(config).__name__}")
        check_names("setting", settings, _SETTINGS)
        # The config's other settings, such as `conditional`, describe a run and not a bank.
        chosen = Config(**{name: getattr(config or Config(), name) for name in _SETTINGS} | settings)
        self._adopt(built_in_discriminators(RunSpec(chosen, tuple(image_shape))), None)

    @classmethod
    def from_modules(cls, discriminators: Iterable[torch.nn.Module], image_shape: Sequence[int] | None = None) -> Self:
        """A bank with copies of these weights. Each module is a Sequential of the form that `to_modules` gives.

        `image_shape` is (C, H, W). It is needed only for rectangles, and only if fastgman did not build the modules.
        """
        bank = cls.__new__(cls)
        torch.nn.Module.__init__(bank)
        bank._adopt(discriminators, image_shape)
        return bank

    def to_modules(self) -> list[torch.nn.Sequential]:
        """Plain copies: Conv2d, (Leaky)ReLU and any Dropout for each layer; then Flatten, Linear and Flatten."""
        copies = [module for stack in self._stacks() for module in stack.to_modules()]
        return [copies[place] for place in self._places]

    def forward(self, images: Tensor) -> Tensor:
        """[B, C, H, W] or [N, B, C, H, W] -> logits [N, B]."""
        count = len(self._places)
        if images.shape[-3:] != self.image_shape or images.shape[:-4] not in ((), (count,)) or images.dim() < 4:
            wanted = ", ".join(map(str, self.image_shape))
            raise SettingError(f"images must be [B, {wanted}] or [{count}, B, {wanted}]; got {list(images.shape)}")
        if not images.is_floating_point() or images.numel() == 0:
            raise SettingError(f"images must be floats, and at least one; got {images.dtype} {list(images.shape)}")
        each, stacks = images.expand(count, -1, -1, -1, -1), self._stacks()
        if len(stacks) == 1:
            return stacks[0](each)
        batches = each.unbind()
        rows = [
            row
            for stack, members in zip(stacks, self._members, strict=True)
            for row in stack(torch.stack([batches[index] for index in members]))
        ]
        return torch.stack([rows[place] for place in self._places])

    def _stacks(self) -> list[Any]:
        return list(self.stacks)

    def _adopt(self, discriminators: Iterable[torch.nn.Module], image_shape: Sequence[int] | None) -> None:
        modules = list(discriminators)
        forms = [_form(index, module, image_shape) for index, module in enumerate(modules)]
        shapes = {(layers[0].hi_res_channels, *(2 * side for side in layers[0].lo_res_size)) for layers, _, _ in forms}
        if len(shapes) != 1:
            raise SettingError(f"a bank needs discriminators for one shape of image; these take {sorted(shapes)}")
        self.image_shape = shapes.pop()
        families: dict[tuple[tuple[Layer, ...], float], list[int]] = {}
        for index, (layers, slope, _) in enumerate(forms):
            families.setdefault((layers, slope), []).append(index)
        self.stacks = torch.nn.ModuleList(
            StackModule([modules[i] for i in members], layers, slope, tuple(forms[i][2] for i in members))
            for (layers, slope), members in families.items()
        )
        self._members = list(families.values())
        stacked = [index for members in self._members for index in members]
        self._places = [stacked.index(index) for index in range(len(modules))]
        self.train(modules[0].training)


def _form(
    index: int, module: torch.nn.Module, image_shape: Sequence[int] | None
) -> tuple[tuple[Layer, ...], float, float]:
    """A plain discriminator's layers, slope and dropout rate. What the bank would compute wrongly is refused."""
    parts = list(module) if type(module) is torch.nn.Sequential else []
    convs = [part for part in parts if type(part) is torch.nn.Conv2d]
    heads = [part for part in parts if type(part) is torch.nn.Linear]
    if convs and heads:
        layers = _layers(index, convs, heads[0], image_shape or getattr(module, "image_shape", None))
        slope = getattr(parts[1], "negative_slope", 0.0)
        rate = next((part.p for part in parts if type(part) is torch.nn.Dropout), None)
        with torch.device("meta"):
            wanted = list(map(_signature, discriminator(layers, slope, rate)))
        if list(map(_signature, parts)) in (wanted, wanted[:-1]) and 0 <= slope < 1:
            return layers, slope, rounded_rate(rate or 0.0)
    raise SettingError(
        f"discriminator {index} is not of the bank's form: a Sequential of Conv2d(…, 4, 2, 1), ReLU or LeakyReLU, and "
        "optionally Dropout, the same for each layer; then Flatten and Linear(…, 1)"
    )


def _layers(
    index: int, convs: list[torch.nn.Conv2d], head: torch.nn.Linear, image_shape: Sequence[int] | None
) -> tuple[Layer, ...]:
    """Without an image shape, the images are taken to be square."""
    channels, shrink = convs[0].in_channels, 2 ** len(convs)
    pixels = head.in_features // convs[-1].out_channels  # of the last map
    shape = tuple(image_shape or (channels, *[isqrt(pixels) * shrink] * 2))
    fits = len(shape) == 3 and shape[0] == channels and shape[1] * shape[2] == pixels * shrink**2
    if not fits or shape[1] % shrink or shape[2] % shrink:
        raise SettingError(
            f"discriminator {index} is not of the bank's form for images of shape {shape}; "
            "give from_modules their image_shape, whose sides each convolution must halve exactly"
        )
    return tuple(
        Layer(conv.in_channels, conv.out_channels, (shape[1] >> depth, shape[2] >> depth))
        for depth, conv in enumerate(convs, 1)
    )


def _signature(layer: torch.nn.Module) -> tuple[Any, ...]:
    """Its settings, and its parameters' names, which differ under spectral or weight norm."""
    settings = layer.extra_repr().replace("inplace=True", "").replace("inplace=False", "").strip(", ")
    return type(layer), settings, [name for name, _ in layer.named_parameters()]
