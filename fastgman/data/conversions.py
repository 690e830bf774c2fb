"""One 8-bit image, in any of Pillow's modes, brought to a given size and number of channels."""

import numpy as np
from PIL import Image

_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
_NO_ALPHA = "RGBX"  # four bands, of which Pillow gives the last no meaning
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def from_pixels(pixels: np.ndarray, has_alpha: bool = True) -> Image.Image:
    """From uint8 [C, H, W]. `has_alpha` says what a fourth band is."""
    channels, height, width = pixels.shape
    mode = _NO_ALPHA if channels == 4 and not has_alpha else _MODES[channels]
    return Image.frombytes(mode, (width, height), pixels.transpose(1, 2, 0).tobytes())


def from_array(pixels: np.ndarray, channels: int) -> Image.Image:
    """From uint8 [C, H, W] that is to get `channels`, where nothing says whether a fourth band is alpha.

    A band that is kept is resized as alpha only if it is mostly clear or opaque, which infrared or depth is not.
    """
    if len(pixels) == channels == 4:
        return from_pixels(pixels, has_alpha=np.isin(pixels[3], (0, 255)).mean() >= 0.5)
    return from_pixels(pixels)


def upright(image: Image.Image, orientation: int) -> Image.Image:
    """Undo an EXIF orientation."""
    return image.transpose(_TURNS[orientation]) if orientation in _TURNS else image


def fitted(image: Image.Image, shape: tuple[int, ...]) -> np.ndarray:
    """uint8 of `shape`, which is [C, H, W]: centre-cropped, resized, and on white unless alpha is kept."""
    channels, height, width = shape
    if channels != 4 and image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    if image.mode != _MODES[channels] and (image.mode, channels) != (_NO_ALPHA, 4):
        image = image.convert(_MODES[channels])
    pixels = np.asarray(image) if image.size == (width, height) else _resized(image, height, width)
    return np.atleast_3d(pixels).transpose(2, 0, 1)


def _resized(image: Image.Image, height: int, width: int) -> np.ndarray:
    """[H, W] or [H, W, C], from the largest central part that has those proportions."""
    kept_width = max(1, min(image.width, round(image.height * width / height)))
    kept_height = max(1, min(image.height, round(image.width * height / width)))
    left, top = (image.width - kept_width) // 2, (image.height - kept_height) // 2
    image = image.crop((left, top, left + kept_width, top + kept_height))
    pixels = np.asarray(image.resize((width, height), Image.Resampling.BICUBIC))
    if image.mode != "RGBA":
        return pixels
    # Pillow weighs colours by alpha, so hidden ones leave no fringe. What stays clear gets its colour back.
    plain = _resized(Image.merge(_NO_ALPHA, image.split()), height, width)
    return np.where(pixels[..., 3:] > 0, pixels, plain)
