"""Sample grids: enlarged to be judged, with names for their rows, and as animations."""

from collections.abc import Sequence
from importlib.util import find_spec
from io import BytesIO
from math import ceil, sqrt
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from ..data.conversions import from_pixels

GAP, _GAP_SHADE = 2, 128
_GRID_WIDTH, _LARGEST_CELL = 1024, 256  # pixels, up to which small images are enlarged
_FONT_SIZE, _MARGIN, _LONGEST_NAME = 15, 8, 28
_FRAME_MILLISECONDS = 80
_PALETTE_PIXELS = 2**15  # from which an animation's colours are chosen


def square_columns(count: int, shape: Sequence[int]) -> int:
    """How many columns make a grid of images [C, H, W] about square."""
    return min(count, ceil(sqrt(count * shape[1] / shape[2])))


def scale_for(columns: int, shape: Sequence[int]) -> int:
    """By how many whole pixels to enlarge each pixel."""
    return max(1, min(_GRID_WIDTH // (columns * shape[2]), _LARGEST_CELL // max(shape[1:])))


def grid(images: Tensor, columns: int, scale: int) -> Image.Image:
    """A picture of uint8 [n, C, H, W], row by row."""
    enlarged = images.numpy().repeat(scale, 3).repeat(scale, 2)
    count, channels, height, width = enlarged.shape
    pitch_y, pitch_x = height + GAP, width + GAP
    pixels = np.full((channels, ceil(count / columns) * pitch_y - GAP, columns * pitch_x - GAP), _GAP_SHADE, np.uint8)
    for index, image in enumerate(enlarged):
        top, left = index // columns * pitch_y, index % columns * pitch_x
        pixels[:, top : top + height, left : left + width] = image
    return from_pixels(pixels)


def captioned(grids: Sequence[Image.Image], titles: Sequence[str] = (), rows: Sequence[str] = ()) -> Image.Image:
    """Grids of one height side by side, with a title above each, and a name to the left of each row."""
    font = _font()
    left = ceil(max(map(font.getlength, rows))) + 2 * _MARGIN if rows else 0
    top = _FONT_SIZE + 2 * _MARGIN if titles else 0
    width = left + sum(each.width for each in grids) + 2 * _MARGIN * (len(grids) - 1)
    picture = Image.new(grids[0].mode, (width, top + grids[0].height), "white")
    draw = ImageDraw.Draw(picture)
    for index, name in enumerate(rows):
        middle = top + (index + 0.5) * grids[0].height / len(rows)
        draw.text((left - _MARGIN, middle), name, "black", font, anchor="rm")
    for index, each in enumerate(grids):
        picture.paste(each, (left, top))
        if titles:
            draw.text((left + each.width / 2, top / 2), titles[index], "black", font, anchor="mm")
        left += each.width + 2 * _MARGIN
    return picture


def class_captions(classes: Sequence[str], labels: Sequence[int]) -> list[str]:
    """Each label's name on one short line. A name with letters that the font lacks also gets its position."""
    font, captions = _font(), []
    missing = bytes(font.getmask("\uffff"))
    for label in labels:
        name = " ".join(classes[label].split())
        if len(name) > _LONGEST_NAME:  # names often differ only at one end
            name = f"{name[: _LONGEST_NAME // 2]}…{name[1 - _LONGEST_NAME // 2 :]}"
        drawn = "".join(c if c.isprintable() and bytes(font.getmask(c)) != missing else "?" for c in name)
        captions.append(name if name and drawn == name else f"{drawn} (class {label})")
    return captions


def png_bytes(picture: Image.Image) -> bytes:
    """Encoding is most of a grid's cost. It needs no torch, and lets other threads run."""
    file = BytesIO()
    picture.save(file, "PNG", compress_level=3)
    return file.getvalue()


def gif_bytes(frames: Sequence[Image.Image]) -> bytes:
    """An endless animation that plays the frames forth and back, so that it never jumps."""
    paletted = _paletted(frames)
    first, *others = *paletted, *paletted[-2:0:-1]
    file = BytesIO()
    first.save(file, "GIF", save_all=True, append_images=others, duration=_FRAME_MILLISECONDS, loop=0, optimize=False)
    return file.getvalue()


def _paletted(frames: Sequence[Image.Image]) -> Sequence[Image.Image]:
    """A GIF has 256 colours, and no partial transparency. All frames share the colours, so that they do not flicker."""
    if frames[0].mode == "L":
        return frames
    white = Image.new("RGBA", frames[0].size, "white")
    opaque = [Image.alpha_composite(white, frame.convert("RGBA")).convert("RGB") for frame in frames]
    side = ceil(sqrt(_PALETTE_PIXELS / len(frames)))
    some_pixels = np.vstack([np.asarray(frame.resize((side, side), Image.Resampling.NEAREST)) for frame in opaque])
    palette = Image.fromarray(some_pixels).quantize(kmeans=_PALETTE_PIXELS)  # this threshold gives one refining pass
    return [frame.quantize(palette=palette, dither=Image.Dither.NONE) for frame in opaque]


def _font() -> ImageFont.FreeTypeFont:
    """Matplotlib's DejaVu Sans, which has far more letters than Pillow's font. Importing Matplotlib would be slow."""
    package = find_spec("matplotlib")
    assert package
    assert package.origin
    path = Path(package.origin).parent / "mpl-data" / "fonts" / "ttf" / "DejaVuSans.ttf"
    # Linux distributions unbundle the font, and Pillow then finds it by its name.
    return ImageFont.truetype(path if path.exists() else path.name, _FONT_SIZE)
