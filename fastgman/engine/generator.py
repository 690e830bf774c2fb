"""The generator, with its backward pass written out."""

from functools import partial
from itertools import pairwise
from typing import NamedTuple

from torch import Tensor

from ..models.spec import RunSpec
from ..models.state import GENERATOR, Batch, State
from ..ops import Ops
from ..ops.batch_norm import Norm, NormGradients
from ..ops.generator_layers import ImageGrads
from ..ops.layout import as_images
from .flat import CHANNELS_LAST, FlatWeights, Slot


class _Block(NamedTuple):
    """Batch norm, ReLU and a transposed convolution, with the maps on its input side."""

    gain: Slot
    shift: Slot
    conv: Slot
    running: Tensor
    statistics: Tensor
    x: Tensor
    activations: Tensor
    delta: Tensor  # the gradient by x

    @property
    def norm(self) -> Norm:
        return Norm(self.gain.weight[0], self.shift.weight[0], self.running, self.statistics, self.x, self.activations)


class FusedGenerator:
    def __init__(self, spec: RunSpec, flat: FlatWeights, ops: Ops) -> None:
        def reserve(name: str, shape: tuple[int, ...], order: tuple[int, ...] | None = None) -> Slot:
            return flat.reserve([GENERATOR + name], shape, order)

        config, layers = spec.config, spec.generator_layers
        new_map = partial(flat.feature_map, 1, config.batches, config.batch_size)
        self._ops = ops
        self._classes = len(spec.classes)
        projection = config.width, *layers[0].lo_res_size, config.latent_dim + self._classes
        self._project = reserve("project.weight", projection, (1, 2, 0, 3))
        self._blocks = [
            _Block(
                gain=reserve(f"norm{k}.weight", (lo_res,)),
                shift=reserve(f"norm{k}.bias", (lo_res,)),
                conv=reserve(f"conv{k}.weight", (lo_res, hi_res, 4, 4), CHANNELS_LAST),
                running=flat.zeros(2, lo_res),
                statistics=flat.zeros(2, lo_res),
                x=new_map(size, lo_res),
                activations=new_map(size, lo_res),
                delta=new_map(size, lo_res),
            )
            for k, (hi_res, lo_res, size) in enumerate(layers)
        ]
        self._bias = reserve(f"conv{len(layers) - 1}.bias", (spec.channels,))
        self._delta = new_map(spec.size, spec.channels)
        self._images = flat.zeros(*self._delta.shape)

    def buffers(self) -> State:
        return {
            f"{GENERATOR}norm{k}.running_{name}": statistic
            for k, block in enumerate(self._blocks)
            for name, statistic in zip(("mean", "var"), block.running, strict=True)
        }

    def forward(self, batch: Batch, trains: bool) -> Tensor:
        ops, last = self._ops, self._blocks[-1]
        self._latents = batch.latents
        if self._classes:
            self._latents = ops.append_labels(batch.latents, batch.labels, self._classes)
        ops.project_norm(self._latents, self._project.compute_weight[0], self._blocks[0].norm)
        for block, following in pairwise(self._blocks):
            ops.transpose_norm(block.activations, block.conv.compute_weight, following.norm)
        ops.transpose_tanh(last.activations, last.conv.compute_weight, self._bias.weight[0], self._images)
        return as_images(self._images[0])

    def backward(self, image_grads: ImageGrads) -> None:
        ops, delta = self._ops, self._delta
        ops.tanh_backward(image_grads, self._images, delta, self._bias.gradient[0])
        for block in reversed(self._blocks):
            ops.weight_gradient(delta, block.activations, block.conv.gradient)
            gradients = NormGradients(block.gain.gradient[0], block.shift.gradient[0], block.delta)
            ops.conv_norm_backward(delta, block.conv.compute_weight, block.norm, gradients)
            delta = block.delta
        ops.project_gradient(delta, self._latents, self._project.gradient[0])
