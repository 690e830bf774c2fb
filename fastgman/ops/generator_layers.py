"""The generator's layers, each with what follows it. Its maps have one group, and a block for each batch."""

from typing import Annotated, NamedTuple

import torch
from torch import Tensor

from ..method.augmentation import Augmentation
from .access import Access, Filters, Output
from .batch_norm import Norm, NormGradients, norm_relu, norm_relu_backward
from .convolutions import conv, conv_transpose
from .layout import as_images, as_map


class ImageGrads(NamedTuple):
    """The discriminators' gradients by the generator's samples, before they are weighed and summed."""

    gradients: Tensor  # [N or batches, B, ...]
    weights: Tensor | None = None  # [N, B]: ∂F/∂logit, if the gradients are those of the logits
    augmentation: Augmentation | None = None  # if the gradients are by the augmented samples

    def total(self, batches: int) -> Tensor:
        """∂F/∂samples [batches, B, ...]."""
        if self.weights is None:
            return self.gradients
        if self.augmentation:
            weighted = self.gradients.contiguous() * self.weights[..., None, None, None]
            each = self.augmentation.adjoint(weighted)
            return each if len(each) == batches else each.sum(0, keepdim=True)
        each = as_map(self.gradients) * self.weights[:, None, None, :, None]
        return as_images(each if len(each) == batches else each.sum(0, keepdim=True))


def project_norm(latents: Tensor, weight: Filters, norm: Norm) -> None:
    """Latents [S·B, L] times a weight [H, W, C, L], then batch norm and ReLU."""
    x = norm.x[0].movedim(3, 1)  # [S, B, H, W, C]
    x.copy_((latents.to(weight.dtype) @ weight.flatten(0, 2).T).view(x.shape))
    norm_relu(norm)


def transpose_norm(lo_res: Tensor, weight: Filters, norm: Norm) -> None:
    conv_transpose(lo_res, weight, norm.x)
    norm_relu(norm)


def transpose_tanh(lo_res: Tensor, weight: Filters, bias: Tensor, out: Output) -> None:
    """`out` has the weights' dtype: bf16 would round 1 - tanh² to 0 early, and the background would stop learning."""
    conv_transpose(lo_res, weight, out)
    out.add_(bias.repeat(out.shape[-2], 1)).tanh_()  # a bias for each image, so that a CPU adds in long runs


def tanh_backward(image_grads: ImageGrads, images: Tensor, out: Output, bias_out: Output) -> None:
    """Write the gradients at the input of the tanh that made the map `images`, and at its bias [C]."""
    delta = torch.ops.aten.tanh_backward.default(as_map(image_grads.total(images.shape[1])), images[0])
    torch.sum(delta, (0, 1, 2, 3), out=bias_out)
    out.copy_(delta)


def conv_norm_backward(hi_res: Tensor, weight: Filters, norm: Annotated[Norm, Access.READ], out: NormGradients) -> None:
    """Take a gradient back through a transposed convolution, and through the batch norm and ReLU before it."""
    conv(hi_res, weight, out.x)
    norm_relu_backward(norm, out)


def project_gradient(delta: Tensor, latents: Tensor, out: Output) -> None:
    out.flatten(0, 2).copy_(delta[0].movedim(3, 1).reshape(len(latents), -1).T @ latents.to(delta.dtype))
