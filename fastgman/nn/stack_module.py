"""A stack of discriminators under autograd."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from ..data.batches import drop_levels, new_masks
from ..engine.dispatch.plan import PlannedOps, planned_ops
from ..engine.flat import Slot
from ..engine.stack import Stack, stack_layout
from ..models.layers import DROPOUT_LEVELS, Layer
from ..models.networks import discriminator, forward_with_masks
from ..ops import Ops
from ..ops.activations import Activation
from ..ops.layout import as_images
from ..utils.torch_internals import backward_keeps_graph

_LEAST_PADDING = 8  # images


class StackModule(nn.Module):
    """G discriminators of one shape: images [G, B, C, H, W] -> logits [G, B]. Parameters are [G, elements]."""

    drop: Tensor

    def __init__(
        self, members: Sequence[nn.Module], layers: tuple[Layer, ...], slope: float, rates: tuple[float, ...]
    ) -> None:
        super().__init__()
        self.layers, self.slope, self.rates = layers, slope, rates
        self.weights = nn.ParameterDict()
        self._layouts = stack_layout(layers)
        # Parameters of five axes would break Module.to(memory_format=...), so they get these shapes only in a call.
        self._stored_shapes = [
            (len(members), *(shape[axis] for axis in order)) for shape, order in self._layouts.values()
        ]
        alike = zip(*(member.parameters() for member in members), strict=True)
        for (name, (shape, order)), weights in zip(self._layouts.items(), alike, strict=True):
            stacked = torch.stack([weight.detach().reshape(shape).permute(order) for weight in weights])
            self.weights[name.replace(".", "_")] = nn.Parameter(stacked.flatten(1).contiguous())
        self.register_buffer("drop", drop_levels(rates, stacked.device), persistent=False)

    @torch.compiler.disable
    def forward(self, images: Tensor) -> Tensor:
        device, weights = images.device.type, list(self.weights.values())
        autocasts = torch.is_autocast_enabled(device) and weights[0].dtype != torch.float64
        call = _Call(self, images, weights, torch.get_autocast_dtype(device) if autocasts else weights[0].dtype)
        # Two nodes, so that autograd skips the weights' gradients in a generator's backward pass, and the reverse.
        inputs = (images, *weights)
        logits = call.logits + _Gradients.apply(call, inputs, 1, *weights)
        return logits + _Gradients.apply(call, inputs, 0, images) if images.requires_grad else logits

    def to_modules(self) -> list[nn.Sequential]:
        def copy(weight: Tensor) -> Tensor:
            return nn.Parameter(weight.detach().clone(memory_format=torch.contiguous_format))

        weights = list(self.weights.values())
        return [self.plain(i, weights, any(self.rates), copy).train(self.training) for i in range(len(self.rates))]

    def plain(self, place: int, weights: Sequence[Tensor], drops: bool, take: Callable[[Tensor], Any]) -> nn.Sequential:
        """One member as a plain module, whose parameters are `take` of its share of the weights."""
        with torch.device("meta"):
            module = discriminator(self.layers, self.slope, self.rates[place] if drops else None)
        for name, slot in self.slots(weights).items():
            path, attribute = name.split(".")
            layer = module.get_submodule(path)
            share = slot.standard(slot.weight[place]).reshape(getattr(layer, attribute).shape)
            delattr(layer, attribute)  # a parameter could be replaced only by another
            setattr(layer, attribute, take(share))
        return module

    def slots(self, weights: Sequence[Tensor]) -> dict[str, Slot]:
        """Views of the parameters in the engine's layout."""
        slots = {name: Slot([], *layout, start=0) for name, layout in self._layouts.items()}
        for slot, weight, shape in zip(slots.values(), weights, self._stored_shapes, strict=True):
            slot.weight = weight.view(shape)
        return slots


def _ops_for(weight: Tensor) -> Ops:
    """The kernels keep weights and their gradients in float32, whatever they compute in."""
    return planned_ops(weight.device) if weight.dtype == torch.float32 else Ops()


def padded_batch(batch: int) -> int:
    """The batch size on which the kernels run. Each size needs its own compiling, so there are four to an octave."""
    step = max(_LEAST_PADDING, 2 ** batch.bit_length() // 8)
    return -(-batch // step) * step


class _Call:
    """One forward pass, with all that its backward passes need. It runs eagerly, so it launches as little as it can."""

    def __init__(self, module: StackModule, images: Tensor, weights: list[Tensor], dtype: torch.dtype) -> None:
        self._module, self._batch = module, images.shape[1]
        ops = _ops_for(weights[0])
        groups, batch = len(images), padded_batch(self._batch) if isinstance(ops, PlannedOps) else self._batch

        def new_map(size: tuple[int, int], channels: int) -> Tensor:
            return images.new_empty((groups, 1, *size, batch, channels), dtype=dtype)  # of one block

        with torch.no_grad(), torch.autocast(images.device.type, enabled=False):
            self._slots = module.slots(weights)
            for slot in self._slots.values():
                slot.compute_weight = slot.weight.to(dtype)
            self._images = new_map((images.shape[3], images.shape[4]), images.shape[2])
            if batch > self._batch:
                self._images.zero_()
            as_images(self._images)[:, 0, : self._batch] = images
            activation = Activation(module.slope)
            self._masks: tuple[Tensor, ...] = ()
            if module.training and any(module.rates):
                self._masks = new_masks(module.layers, module.drop, 1, batch)
                keys = torch.randint(2**62, (len(self._masks),), device=images.device)
                ops.dropout_masks(keys, keys.new_zeros(()), module.drop, self._masks)
                levels = module.drop.to(torch.promote_types(weights[0].dtype, torch.float32))
                activation = Activation(module.slope, scale=DROPOUT_LEVELS / (DROPOUT_LEVELS - levels))
            self._stack = Stack(module.layers, self._slots, activation, new_map, ops)
            logits = weights[0].new_empty(groups, 1, batch)
            self._stack.forward(self._images, self._masks, logits)
            self.logits = logits[:, 0, : self._batch]

    @cached_property
    def _backward_stack(self) -> Stack:
        """The stack after its backward pass, which the images' gradient and the weights' share."""
        self._stack.backward()
        return self._stack

    def image_gradient(self, d_logits: Tensor) -> Tensor:
        gradient = torch.empty_like(self._images)
        self._backward_stack.image_gradients(slice(None), gradient)
        return as_images(gradient)[:, 0, : self._batch] * d_logits[:, :, None, None, None]

    def weight_gradients(self, d_logits: Tensor) -> list[Tensor]:
        for slot in self._slots.values():
            slot.gradient = torch.empty_like(slot.weight)
        # The images that fill the batch up count for nothing.
        padding = self._images.shape[-2] - self._batch
        self._backward_stack.weight_gradients(pad(d_logits, (0, padding)).contiguous()[:, None])
        return [slot.gradient.flatten(1) for slot in self._slots.values()]

    def plain_logits(self, images: Tensor, weights: Sequence[Tensor]) -> Tensor:
        """The same logits from ordinary ops, which autograd can differentiate any number of times."""
        logits = []
        for place, x in enumerate(images.to(weights[0].dtype)):
            member = self._module.plain(place, weights, bool(self._masks), lambda share: share)
            masks = [mask[place, 0, :, :, : self._batch] for mask in self._masks]
            logits.append(forward_with_masks(member, x, masks))
        return torch.stack(logits)


class _Gradients(torch.autograd.Function):
    """Adds zero to a call's logits, and takes their gradient back to the images (input 0) or the weights (from 1)."""

    @staticmethod
    def forward(ctx: Any, call: _Call, inputs: tuple[Tensor, ...], first: int, *targets: Tensor) -> Tensor:
        ctx.call, ctx.targets = call, slice(first, first + len(targets))
        ctx.save_for_backward(*inputs)
        return torch.zeros_like(call.logits)

    @staticmethod
    def backward(ctx: Any, d_logits: Tensor) -> tuple[Tensor | None, ...]:
        inputs, call = ctx.saved_tensors, ctx.call  # raises if a weight has changed since the forward pass
        with torch.autocast(d_logits.device.type, enabled=False):
            if torch.is_grad_enabled():  # create_graph: the fused backward pass has no derivative of its own
                # Aliases, so that only this call's use of each input is followed.
                inputs = [tensor.view_as(tensor).requires_grad_() for tensor in inputs]
                logits = call.plain_logits(inputs[0], inputs[1:])
                gradients = torch.autograd.grad(logits, inputs[ctx.targets], d_logits, create_graph=True)
            elif ctx.targets.start:
                gradients = call.weight_gradients(d_logits)
            else:
                gradients = (call.image_gradient(d_logits),)
        if not backward_keeps_graph():
            del ctx.call  # as autograd frees saved tensors, so that a loss that is kept does not keep the activations
        return None, None, None, *gradients
