"""A stack of discriminators under autograd."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from ..data.batches import drop_levels, new_masks
from ..engine.flat import Slot
from ..engine.stack import Stack, stack_layout
from ..models.networks import discriminator, forward_with_masks
from ..models.spec import DROPOUT_LEVELS, Layer
from ..ops import Ops
from ..ops.activations import Activation
from ..ops.layout import as_images, as_map, per_image


class StackModule(nn.Module):
    """G discriminators of one shape: images [G, B, C, H, W] -> logits [G, B]. Parameters are [G, elements]."""

    drop: Tensor

    def __init__(
        self, members: Sequence[nn.Module], layers: tuple[Layer, ...], slope: float, rates: tuple[float, ...]
    ) -> None:
        super().__init__()
        self.layers, self.slope, self.rates = layers, slope, rates
        self.weights = nn.ParameterDict()
        alike = zip(*(member.parameters() for member in members), strict=True)
        for (name, (shape, order)), weights in zip(stack_layout(layers).items(), alike, strict=True):
            stacked = torch.stack([weight.detach().reshape(shape).permute(order) for weight in weights])
            self.weights[name.replace(".", "_")] = nn.Parameter(stacked.flatten(1).contiguous())
        self.register_buffer("drop", drop_levels(rates, stacked.device), persistent=False)

    @torch.compiler.disable
    def forward(self, images: Tensor) -> Tensor:
        device, weights = images.device.type, self._shaped_weights()
        autocasts = torch.is_autocast_enabled(device) and weights[0].dtype != torch.float64
        call = _Call(self, images, weights, torch.get_autocast_dtype(device) if autocasts else weights[0].dtype)
        # Two nodes, so that autograd skips the weights' gradients in a generator's backward pass, and the reverse.
        inputs = (images, *weights)
        return call.logits + _Pull.apply(call, inputs, 0, images) + _Pull.apply(call, inputs, 1, *weights)

    def to_modules(self) -> list[nn.Sequential]:
        def copy(weight: Tensor) -> Tensor:
            return nn.Parameter(weight.detach().clone(memory_format=torch.contiguous_format))

        weights = self._shaped_weights()
        return [self.plain(i, weights, any(self.rates), copy).train(self.training) for i in range(len(self.rates))]

    def plain(self, place: int, weights: Sequence[Tensor], drops: bool, take: Callable[[Tensor], Any]) -> nn.Sequential:
        """One member as a plain module, whose parameters are `take` of its share of the weights."""
        with torch.device("meta"):
            module = discriminator(self.layers, self.slope, self.rates[place] if drops else None)
        for (name, slot), weight in zip(self.slots().items(), weights, strict=True):
            layer, attribute = name.split(".")
            share = slot.standard(weight[place]).reshape(module.get_parameter(name).shape)
            module.get_submodule(layer)._parameters[attribute] = take(share)
        return module

    def _shaped_weights(self) -> list[Tensor]:
        """In the engine's layout. Parameters of five axes would break Module.to(memory_format=...)."""
        layouts = zip(self.weights.values(), stack_layout(self.layers).values(), strict=True)
        return [weight.unflatten(1, [shape[axis] for axis in order]) for weight, (shape, order) in layouts]

    def slots(self) -> dict[str, Slot]:
        return {name: Slot([], *layout, start=0) for name, layout in stack_layout(self.layers).items()}


class _Call:
    """One forward pass, with all that its backward passes need."""

    def __init__(self, module: StackModule, images: Tensor, weights: list[Tensor], dtype: torch.dtype) -> None:
        self._module, self._slots, ops = module, module.slots(), Ops()
        groups, batch = images.shape[:2]
        with torch.no_grad(), torch.autocast(images.device.type, enabled=False):
            for slot, weight in zip(self._slots.values(), weights, strict=True):
                slot.weight, slot.compute_weight = weight.detach(), weight.detach().to(dtype)
            self._images = x = as_map(images.detach()[:, None]).to(dtype).contiguous()  # one block
            self._masks: tuple[Tensor, ...] = ()
            if module.training and any(module.rates):
                self._masks = new_masks(module.layers, module.drop, 1, batch)
                keys = torch.randint(2**62, (len(self._masks),), device=x.device)
                ops.dropout_masks(keys, keys.new_zeros(()), module.drop, self._masks)
            levels = module.drop.to(torch.promote_types(weights[0].dtype, torch.float32))
            gate = Activation(module.slope, scale=1 / (1 - levels / DROPOUT_LEVELS))
            self._stack = Stack(
                module.layers, self._slots, gate, lambda side, c: x.new_empty(groups, 1, side, side, batch, c), ops
            )
            self.logits = weights[0].new_empty(groups, batch)
            self._stack.forward(x, self._masks, self.logits[:, None])

    @cached_property
    def _swept(self) -> Stack:
        self._stack.backward()
        return self._stack

    def image_gradient(self, s: Tensor) -> Tensor:
        gradient = torch.empty_like(self._images)
        self._swept.image_gradients(slice(None), gradient)
        return as_images(gradient * per_image(s[:, None]))[:, 0]

    def weight_gradients(self, s: Tensor) -> list[Tensor]:
        for slot in self._slots.values():
            slot.gradient = torch.empty_like(slot.weight)
        self._swept.weight_gradients(s[:, None])
        return [slot.gradient for slot in self._slots.values()]

    def plain_logits(self, images: Tensor, weights: Sequence[Tensor]) -> Tensor:
        """The same logits from ordinary ops, which autograd can differentiate any number of times."""
        logits = []
        for place, x in enumerate(images.to(weights[0].dtype)):
            member = self._module.plain(place, weights, bool(self._masks), lambda share: share)
            logits.append(forward_with_masks(member, x, [mask[place, 0] for mask in self._masks]))
        return torch.stack(logits)


class _Pull(torch.autograd.Function):
    """Adds zero to a call's logits, and pulls their gradient back to the images (input 0) or the weights (from 1)."""

    @staticmethod
    def forward(ctx: Any, call: _Call, inputs: tuple[Tensor, ...], first: int, *targets: Tensor) -> Tensor:
        ctx.call, ctx.targets = call, slice(first, first + len(targets))
        ctx.save_for_backward(*inputs)
        return torch.zeros_like(call.logits)

    @staticmethod
    def backward(ctx: Any, s: Tensor) -> tuple[Tensor | None, ...]:
        inputs, call = ctx.saved_tensors, ctx.call  # raises if a weight has changed since the forward pass
        with torch.autocast(s.device.type, enabled=False):
            if torch.is_grad_enabled():  # create_graph: the sweep has no derivative of its own
                # Aliases, so that only this call's use of each input is followed.
                inputs = [tensor.view_as(tensor).requires_grad_() for tensor in inputs]
                logits = call.plain_logits(inputs[0], inputs[1:])
                gradients = torch.autograd.grad(logits, inputs[ctx.targets], s, create_graph=True)
            else:
                gradients = call.weight_gradients(s) if ctx.targets.start else [call.image_gradient(s)]
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            del ctx.call  # as autograd frees saved tensors, so that a loss that is kept does not keep the activations
        return None, None, None, *gradients
