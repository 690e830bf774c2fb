"""The built-in generator in evaluation mode, on the engine's ops.

It computes in float32 whatever the run trained in, so that its images are those of the plain module and the exports.
"""

from math import prod

import torch
from torch import Tensor

from ..models.layers import NORM_EPS
from ..models.spec import RunSpec
from ..models.state import State
from ..ops import Ops
from ..ops.layout import as_images
from .flat import CHANNELS_LAST


class Sampler:
    """Each batch norm is folded into the layer before it, which leaves a bias and a ReLU.

    `tensors` are the generator's, under the plain module's names and on the device that is to compute.
    """

    def __init__(self, spec: RunSpec, tensors: State, ops: Ops) -> None:
        self._ops = ops
        weights = _linear_weights(spec, tensors)
        self._biases = []
        for k, weight in enumerate(weights[:-1]):
            scale = tensors[f"norm{k}.weight"] * (tensors[f"norm{k}.running_var"] + NORM_EPS).rsqrt()
            weights[k] = weight * scale
            self._biases.append(tensors[f"norm{k}.bias"] - scale * tensors[f"norm{k}.running_mean"])
        self._project, *self._convs = weights
        self._last_bias = tensors[f"conv{len(self._convs) - 1}.bias"]

    def __call__(self, inputs: Tensor) -> Tensor:
        """Blocks of inputs [S, B, L] -> a view of images [S, B, C, H, W] in [-1, 1]."""
        x = _projected(inputs, self._project)
        for k, (bias, weight) in enumerate(zip(self._biases, self._convs, strict=True)):
            x.add_(_for_each_image(bias, x)).relu_()
            out = _upsampled_like(x, weight)
            if k < len(self._convs) - 1:
                self._ops.conv_transpose(x, weight, out)
            else:
                self._ops.transpose_tanh(x, weight, self._last_bias, out)
            x = out
        return as_images(x[0])


def measure_statistics(spec: RunSpec, tensors: State, batches: Tensor, at_once: int) -> State:
    """The running statistics that batches of inputs [S, B, L] give in training mode, as a plain mean over them.

    It takes `at_once` batches in each pass. The passes are too few to be worth compiling kernels for.
    """
    project, *convs = _linear_weights(spec, tensors)
    measured: list[list[Tensor]] = [[] for _ in convs]
    for inputs in batches.split(at_once):
        x = _projected(inputs, project)
        for k, weight in enumerate(convs):
            mean = _mean_of_each_block(x)
            variance = _mean_of_each_block(x.sub_(_for_each_image(mean, x)).square())
            rows = prod(x.shape[2:5])
            measured[k].append(torch.stack([mean, variance * (rows / (rows - 1))]).flatten(1, -2))
            if k < len(convs) - 1:
                scale = tensors[f"norm{k}.weight"] * (variance + NORM_EPS).rsqrt()
                x.mul_(_for_each_image(scale, x)).add_(_for_each_image(tensors[f"norm{k}.bias"], x)).relu_()
                out = _upsampled_like(x, weight)
                Ops().conv_transpose(x, weight, out)
                x = out
    return {
        f"norm{k}.running_{name}": statistic
        for k, parts in enumerate(measured)
        for name, statistic in zip(("mean", "var"), torch.cat(parts, 1).mean(1), strict=True)
    }


def largest_map(spec: RunSpec) -> int:
    """How many values the largest feature map has for one image."""
    pixels, layers = prod(spec.shape[1:]), spec.generator_layers[::-1]
    return max(prod(spec.shape), *(pixels // 4 ** (k + 1) * layer.lo_res_channels for k, layer in enumerate(layers)))


def _linear_weights(spec: RunSpec, tensors: State) -> list[Tensor]:
    """The projection [H, W, L, C], then each convolution [1, K, 4, 4, C]. The last axis is always the output's."""
    depth = len(spec.generator_layers)
    first_map = (-1, *(side >> depth for side in spec.shape[1:]))
    project = tensors["project.weight"].unflatten(0, first_map).permute(1, 2, 3, 0)
    convs = [tensors[f"conv{k}.weight"].permute(CHANNELS_LAST)[None] for k in range(depth)]
    return [weight.contiguous() for weight in (project, *convs)]


def _projected(inputs: Tensor, weight: Tensor) -> Tensor:
    """[S, B, L] -> a map [1, S, H, W, B, C]."""
    height, width, _, channels = weight.shape
    x = inputs.flatten(0, 1) @ weight.flatten(0, 1)  # [H·W, S·B, C]
    return x.view(1, height, width, *inputs.shape[:2], channels).movedim(3, 1).contiguous()


def _upsampled_like(x: Tensor, weight: Tensor) -> Tensor:
    groups, blocks, height, width, batch, _ = x.shape
    return x.new_empty(groups, blocks, 2 * height, 2 * width, batch, weight.shape[-1])


def _mean_of_each_block(x: Tensor) -> Tensor:
    """A map -> [1, S, 1, 1, 1, C]. Two stages keep a CPU's sums in long runs."""
    return x.mean((2, 3), keepdim=True).mean(4, keepdim=True)


def _for_each_image(vector: Tensor, x: Tensor) -> Tensor:
    """[..., C] -> [..., B, C], with which a CPU works in long runs although the channels are few."""
    return vector.expand(*vector.shape[:-2], *x.shape[-2:]).contiguous()
