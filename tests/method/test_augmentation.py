import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastgman import Config, SettingError
from fastgman.config.settings import AUGMENTATIONS
from fastgman.data.batches import Draws
from fastgman.method.augmentation import DRAWS, Augmentation
from fastgman.models.spec import RunSpec
from fastgman.models.state import Batch
from fastgman.ops import Ops
from fastgman.ops.generator_layers import ImageGrads
from fastgman.ops.layout import as_images, as_map
from tests.support.backends import feed_of
from tests.support.common import seeded, small_spec


def drawn(batch_size, update=0, shape=(1, 16, 32), **settings):
    """A pass in which every image is all ones."""
    spec = small_spec(shape, batch_size=batch_size, split_batch=False, dropout=None, **settings)
    images = torch.ones(batch_size, *shape)
    draws = Draws(spec, feed_of(spec, "cpu"), Ops())
    return draws.critic_pass(torch.tensor(update), Batch(images), images[None], spec.penalty).inputs


def test_translation_moves_by_whole_pixels_up_to_an_eighth_and_fills_with_zero():
    inputs = drawn(3000, augment="translation")
    image = torch.arange(1.0, 16 * 32 + 1).view(16, 32)
    moved = inputs._replace(real=image.expand_as(inputs.real)).blocks()[0].flatten(0, 2)
    down, across = (moved[:, 8, 16].long() - 1) // 32 - 8, (moved[:, 8, 16].long() - 1) % 32 - 16
    assert ((down + 2).bincount() / len(moved)).tolist() == pytest.approx([1 / 5] * 5, abs=0.015)
    assert ((across + 4).bincount() / len(moved)).tolist() == pytest.approx([1 / 9] * 9, abs=0.015)
    padded = torch.nn.functional.pad(image, (4, 4, 2, 2))
    for each, y, x in zip(moved[:50], down + 2, across + 4, strict=False):
        assert torch.equal(each, padded[y : y + 16, x : x + 32])


def test_cutout_zeroes_a_box_of_half_the_side_centred_anywhere():
    holes = 1 - drawn(1000, augment="cutout").blocks()[0].flatten(0, 2)
    heights, widths = holes.amax(2).sum(1), holes.amax(1).sum(1)
    assert torch.equal(holes.sum((1, 2)), heights * widths)
    assert (heights.min(), heights.max(), widths.min(), widths.max()) == (4, 8, 8, 16)


def test_colour_by_hand():
    """Two pixels with greys 2 and 6, so the mean is 4. Brightness adds 0.25, saturation is 1.5 and contrast 0.5."""
    image = torch.tensor([[1.0, 6], [2, 6], [3, 6]]).view(1, 1, 3, 1, 2)
    draws = torch.tensor([[[0, 0, 0, 0, 0.5, 0.5, -1]]])
    assert Augmentation(("colour",), draws).apply(image).view(3, 2).tolist() == [[2.5, 5.25], [3.25, 5.25], [4, 5.25]]


@given(st.sets(st.sampled_from(AUGMENTATIONS), min_size=1), st.sampled_from([1, 3]), st.sampled_from([1, 3, 4]))
def test_the_backward_op_is_the_adjoint_of_the_forward_one(kinds, batches, channels):
    source, shape = seeded(), (channels, 24, 16)
    x, g = (torch.randn(count, 5, *shape, dtype=torch.float64, generator=source) for count in (batches, 3))
    inputs = drawn(5, shape=shape, augment=tuple(kinds))
    packed = torch.zeros(2, 3, 2, *as_map(g).shape[1:], dtype=torch.float64)
    for fake, out in zip((x, 0 * x), packed, strict=True):
        Ops().pack_inputs(inputs._replace(fake=fake), out)
    linear_part = as_images(packed[0, :, 1] - packed[1, :, 1])

    delta, at_zero = torch.zeros(2, 1, *as_map(x).shape, dtype=torch.float64)  # where the tanh has a slope of 1
    grads = ImageGrads(g, torch.ones(3, 5), inputs.augmentation_of(1))
    Ops().tanh_backward(grads, at_zero, delta, x.new_zeros(channels))
    assert float((as_images(delta[0]) * x).sum()) == pytest.approx(float((linear_part * g).sum()), rel=1e-10)


def test_draws_are_independent_across_discriminators_blocks_updates_and_kinds():
    first, second = (drawn(4000, update, (1, 16, 16), augment="cutout", penalty="gp") for update in (0, 1))
    series = torch.stack([first.augmentation.draws, second.augmentation.draws]).movedim(3, -1).flatten(0, 3)
    assert len(series) == 2 * 3 * 3 * DRAWS
    assert (torch.corrcoef(series) - torch.eye(len(series))).abs().max() < 0.08


def test_images_are_mixed_before_they_are_augmented():
    inputs = drawn(4, augment="translation", penalty="gp")
    mixed = inputs._replace(fake=3 * inputs.fake).blocks()[2]
    assert (mixed == 0).any()
    for image in mixed.flatten(0, 1):
        assert len(image[image != 0].unique()) == 1


@pytest.mark.parametrize("setting", [{"augment": "cutout"}, {"mirror": True}])
def test_samples_that_are_not_images_are_refused(setting):
    with pytest.raises(SettingError, match=rf"{next(iter(setting))} needs samples of shape \[C, H, W\]"):
        RunSpec(Config(**setting), (2,))
