"""One rule says which values are black and white, whatever holds them."""

import imagecodecs
import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

from fastgman import DataError, SettingError, load_images
from fastgman.data.images import Reading
from fastgman.data.samples import load_samples
from tests.support.common import noise_images

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

WANTED = noise_images(5, 1, 16)
WANTED[0] //= 4  # one dark image and one bright, which alone would each suggest another range
WANTED[1] = WANTED[1] // 2 + 128
LEVELS = WANTED[:, 0].numpy().astype(np.float64)


@pytest.fixture(params=["array", "dataset", "tiffs", "npys"])
def held(request, tmp_path):
    """Puts [n, H, W] into one kind of source."""

    def hold(values):
        if request.param in ("array", "dataset"):
            return values if request.param == "array" else list(values)
        for index, image in enumerate(values):
            if request.param == "tiffs":
                tifffile.imwrite(tmp_path / f"{index}.tif", image)
            else:
                np.save(tmp_path / f"{index}.npy", image)
        return tmp_path

    return hold


def with_corner(values, corner):
    values = values.copy()
    values[-1, 0, 0] = corner
    return values


CLEAR = {
    "[0, 1]": (LEVELS / 255).astype("f4"),
    "[-1, 1]": LEVELS / 127.5 - 1,
    "[0, 255]": LEVELS.astype("u2"),
    "[0, 65535]": LEVELS.astype("u2") * 257,
}


@pytest.mark.parametrize("span", CLEAR)
def test_a_set_has_one_range_which_is_printed(held, span, capsys):
    assert torch.equal(load_images(held(CLEAR[span])), WANTED)
    assert capsys.readouterr().err.endswith(f"5 images of 1×16×16 in {span}\n")


@pytest.mark.parametrize(
    ("span", "corner", "shade"), [("[0, 1]", -0.015, 0), ("[0, 1]", 1.01, 255), ("[-1, 1]", -1.01, 0)]
)
def test_a_slight_overshoot_is_clipped(span, corner, shade):
    assert np.array_equal(load_images(with_corner(CLEAR[span], corner))[:, 0], with_corner(LEVELS, shade))


@pytest.mark.parametrize("corner", [-0.1, 1.1, 3])
def test_a_larger_overshoot_is_refused(corner):
    with pytest.raises(DataError, match="value_range"):
        load_images(with_corner(CLEAR["[0, 1]"], corner))


UNCLEAR = {
    "12 bits": (LEVELS.astype("u2") * 16, (0, 4080), LEVELS),
    "mask": (LEVELS.astype("u1") // 128, (0, 1), LEVELS // 128 * 255),
    "CT": (with_corner(LEVELS.astype("i2") * 4 - 1000, -3024), (-1000, 20), with_corner(LEVELS, 0)),
    "decibels": (LEVELS / 255 * 80 - 80, (-80, 0), LEVELS),
    "negative": (LEVELS.astype("u2") * 4, (1020, 0), 255 - LEVELS),
}


@pytest.mark.parametrize(("values", "span", "wanted"), UNCLEAR.values(), ids=UNCLEAR)
def test_an_unclear_range_is_refused_until_it_is_given(held, values, span, wanted):
    source = held(values)
    with pytest.raises(DataError, match=r"not clear.*value_range \(--value-range"):
        load_images(source, skip_bad=True)
    assert np.array_equal(load_images(source, value_range=span)[:, 0], wanted)


def test_a_given_range_clips_infinity_and_not_nan(held):
    silence = with_corner(LEVELS - 255, -np.inf)
    assert np.array_equal(load_images(held(silence), value_range=np.array([-255, 0]))[:, 0], with_corner(LEVELS, 0))
    with pytest.raises(DataError, match=r"4\b.* holds NaN"):
        load_images(held(with_corner(LEVELS, np.nan)), value_range=(0, 255))


def test_an_image_with_nan_can_be_skipped(held):
    with pytest.warns(UserWarning, match="skipped 1 bad"):
        assert torch.equal(load_images(held(with_corner(LEVELS, np.nan)), skip_bad=True), WANTED[:-1])


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_twelve_bits_in_a_png_beside_an_ordinary_one(tmp_path, channels):
    colour = np.dstack([LEVELS[2]] * 3).astype("u2")
    bands = np.dstack([colour * 16, np.full((16, 16), 65535, "u2")])[..., :channels]
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(np.ascontiguousarray(bands)))
    Image.fromarray(colour.astype("u1")).save(tmp_path / "b.png")
    with pytest.raises(DataError, match="12 or 14 of their 16 bits"):
        load_images(tmp_path)
    assert torch.equal(load_images(tmp_path, value_range=(0, 4080)), WANTED[2].expand(2, 3, -1, -1))


def test_sixteen_bit_colour_has_the_pixels_that_pillow_sees(tmp_path):
    values = np.random.default_rng(0).integers(2**16, size=(16, 16, 3), dtype="u2")
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(values))
    with Image.open(tmp_path / "a.png") as image:
        assert np.array_equal(load_images(tmp_path)[0].permute(1, 2, 0), image)


def test_a_nearly_black_set_is_pointed_out_and_dark_icons_are_not():
    with pytest.warns(UserWarning, match=r"span only \[0, 3\].*value_range"):
        load_images(WANTED // 64)
    icon = Image.fromarray(np.dstack([np.ones((16, 16), "u1"), np.eye(16, dtype="u1") * 255]))
    assert load_images([icon]).unique().tolist() == [1, 255]


def test_a_given_range_makes_pixels_of_an_own_networks_floats():
    values = LEVELS.reshape(5, -1) - 255
    assert load_samples(Reading(values), (256,), any_numbers=True).dtype == torch.float32
    assert load_samples(Reading(values, value_range=(-255, 0)), (256,), any_numbers=True).equal(WANTED.flatten(1))


@pytest.mark.parametrize("span", [(1, 1), (0, np.inf), 4095, (0, 1, 2), ("0", "1")])
def test_a_range_is_two_different_numbers(span):
    with pytest.raises(SettingError, match="value_range must be"):
        load_images(WANTED, value_range=span)
