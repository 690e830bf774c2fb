"""Users' own modules as players of the fused step. Autograd runs them, and their weights live in the flat buffer."""

import torch
from torch import Tensor, nn

from ...config.settings import Config
from ...data.batches import Pass
from ...method.autograd_pass import call_module, run_discriminators
from ...models.conditioning import network_inputs
from ...models.networks import copy_of
from ...models.state import DISCRIMINATORS, GENERATOR, Batch, State, tensors_of, weights_of
from ...ops.generator_layers import ImageGrads
from ...utils.torch_internals import foreach_copy_
from ..flat import FlatWeights
from .anchors import Anchors


class _Adaptor:
    def __init__(self, module: nn.Module, prefix: str, flat: FlatWeights) -> None:
        self._module, self._prefix, self._flat = copy_of(module, flat.device, flat.dtype), prefix, flat
        self._weights = weights_of(self._module)
        self._slots = [flat.adopt(prefix + name, weight) for name, weight in self._weights.items()]
        self._anchors: Anchors | None = None

    def buffers(self) -> State:
        """What the module keeps besides the weights that train."""
        return {self._prefix + name: t for name, t in tensors_of(self._module).items() if name not in self._weights}

    def _run(self, module: nn.Module, *inputs: Tensor) -> Tensor:
        self._anchors = self._anchors or Anchors(self._module)  # only now do the weights lie in the flat buffer
        return call_module(module, self._flat.compute_dtype, *inputs)

    def _settle(self) -> None:
        """After the last backward pass through the module."""
        assert self._anchors
        self._anchors.settle()

    def _write_gradients(self, outputs: list[Tensor], cotangents: list[Tensor], retain: bool = False) -> None:
        weights = list(self._weights.values())
        gradients = torch.autograd.grad(outputs, weights, cotangents, retain_graph=retain, materialize_grads=True)
        foreach_copy_([slot.standard(slot.gradient[0]) for slot in self._slots], [g.detach() for g in gradients])


class OwnGenerator(_Adaptor):
    def __init__(self, config: Config, module: nn.Module, flat: FlatWeights) -> None:
        super().__init__(module, GENERATOR, flat)
        self._batches = config.batches

    def forward(self, batch: Batch, trains: bool) -> Tensor:
        inputs = network_inputs(batch.latents.to(self._flat.dtype, copy=True), batch.labels)
        with torch.set_grad_enabled(trains):
            self._samples = self._run(self._module, *inputs).unflatten(0, (self._batches, -1))
        return self._samples.detach()

    def backward(self, image_grads: ImageGrads) -> None:
        self._write_gradients([self._samples], [image_grads.total(self._batches)])
        del self._samples
        self._settle()


class OwnDiscriminators(_Adaptor):
    """The bank's shortcuts are wrong for batch norm and smooth activations, so none is taken here."""

    def __init__(self, members: nn.ModuleList, flat: FlatWeights) -> None:
        super().__init__(members, DISCRIMINATORS, flat)
        self._members = list(self._module.children())

    def forward(self, drawn: Pass) -> tuple[Tensor, Tensor]:
        def forward(index: int, block: int, images: Tensor) -> Tensor:
            labels = None if drawn.labels is None else drawn.labels[index]
            return self._run(self._members[index], *network_inputs(images, labels))

        self._fake = drawn.inputs.fake.detach().requires_grad_()
        blocks = drawn.inputs._replace(fake=self._fake).blocks()
        self._outputs = run_discriminators(forward, len(self._members), blocks, drawn.penalty)
        return self._outputs[0].detach(), self._outputs[1].detach()

    def backward(
        self, d_logits_critic: Tensor | None, d_logits_generator: Tensor | None, penalties_out: Tensor
    ) -> ImageGrads | None:
        (real, fake, penalties), images = self._outputs, self._fake
        del self._outputs, self._fake
        if d_logits_critic is not None:
            loss = (torch.stack([real, fake], 1) * d_logits_critic).sum() + penalties.sum()
            self._write_gradients([loss], [torch.ones_like(loss)], retain=d_logits_generator is not None)
            penalties_out.copy_(penalties.detach())
        image_grads = None
        if d_logits_generator is not None:
            (gradient,) = torch.autograd.grad(fake, images, d_logits_generator, materialize_grads=True)
            image_grads = ImageGrads(gradient.detach())
        self._settle()
        return image_grads
