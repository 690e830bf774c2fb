"""Augmentation and classes in the kernels at the two ends of the bank, against their twins."""

import pytest
import torch

from fastgman.config.settings import AUGMENTATIONS
from fastgman.method.augmentation import DRAWS, Augmentation
from fastgman.method.inputs import Inputs
from fastgman.ops.activations import Activation
from fastgman.ops.bank_ends import Projection
from fastgman.ops.generator_layers import ImageGrads
from fastgman.ops.layout import as_images
from tests.kernels.test_layers import HALF, check, zeros
from tests.support.common import DEVICE, seeded


def floats(*shape):
    return zeros(*shape, dtype=torch.float32)


@pytest.mark.parametrize(
    ("kinds", "batches", "channels", "dtype"),
    [
        (("translation",), 1, 3, HALF),
        (("cutout",), 2, 1, HALF),
        (("colour",), 2, 4, torch.float32),
        (AUGMENTATIONS, 1, 3, torch.float32),
    ],
)
def test_augmentation_forward_and_back(kinds, batches, channels, dtype):
    size, batch = (24, 16), 5
    fakes, seen = floats(1, batches, *size, batch, channels), zeros(2, 3, *size, batch, channels, dtype=dtype)
    augmentation = Augmentation(kinds, floats(3, 2, batch, DRAWS))
    inputs = Inputs(floats(batches, batch, channels, *size), as_images(fakes[0]), floats(batches, batch), augmentation)
    check("pack_inputs", inputs, seen)
    grads = ImageGrads(as_images(seen[:, 1]), floats(2, batch), inputs.augmentation_of(1))
    check("tanh_backward", grads, fakes, fakes.to(dtype), floats(channels))


@pytest.mark.parametrize(
    ("classes", "channels", "shared", "dtype"), [(2, 5, False, torch.float32), (40, 72, True, HALF)]
)
def test_classes(classes, channels, shared, dtype):
    batch = 3 if shared else 35
    labels = torch.randint(classes, (1 if shared else 2, batch), generator=seeded()).to(DEVICE).expand(2, -1)
    x, embedding = zeros(2, 2, 3, 2, batch, channels, dtype=dtype), zeros(2, classes, channels, dtype=dtype)
    last, weight = Activation(0.2, activations=x), zeros(2, 3, 2, channels, dtype=dtype)
    check("linear_head", weight, floats(2), last, floats(2, 2, batch), x.clone(), Projection(embedding, labels))
    check("embedding_gradient", x, floats(2, 2, batch), labels, embedding.float())
    check("append_labels", floats(batch, 100), labels[0], classes)
