"""What Pillow leaves undone with a PNG: its checksums, long metadata, and 16-bit colour."""

import struct
import zlib
from contextlib import suppress

from PIL.PngImagePlugin import MAX_TEXT_CHUNK

from ..errors import DataError
from .rasters import Raster

SIGNATURE = b"\x89PNG\r\n\x1a\n"

_DEPTH, _COLOUR_TYPE = 24, 25  # their places in the file
_COMPRESSED_METADATA = (b"zTXt", b"iTXt", b"iCCP")


def checked(data: bytes) -> bytes:
    """The file, with every checksum verified, and without any metadata so long that Pillow would refuse it."""
    kept, start = [SIGNATURE], len(SIGNATURE)
    while start + 8 <= len(data):
        length, kind = struct.unpack_from(">I4s", data, start)
        chunk = data[start : start + length + 12]  # the length, the kind, the body and the checksum
        if kind == b"IEND":
            return b"".join([*kept, chunk])
        if len(chunk) < length + 12:
            break
        if zlib.crc32(chunk[4:-4]) != int.from_bytes(chunk[-4:]):
            raise DataError("it is damaged: a checksum is wrong")
        if not (kind in _COMPRESSED_METADATA and _is_too_long(kind, chunk[8:-4])):
            kept.append(chunk)
        start += len(chunk)
    raise DataError("it is truncated")


def _is_too_long(kind: bytes, body: bytes) -> bool:
    rest = body.partition(b"\0")[2]  # what follows the keyword: flags, in iTXt two more strings, and the text
    text = rest[2:].split(b"\0", 2)[-1] if kind == b"iTXt" else rest[1:]
    with suppress(zlib.error):
        return len(zlib.decompressobj().decompress(text, MAX_TEXT_CHUNK)) == MAX_TEXT_CHUNK
    return False


def is_deep_colour(data: bytes) -> bool:
    """Whether the file has several bands of 16 bits."""
    return data[_DEPTH] == 16 and data[_COLOUR_TYPE] != 0


def deep_colour(data: bytes, orientation: int) -> Raster:
    from imagecodecs import png_decode

    bands = png_decode(data).transpose(2, 0, 1)
    if len(bands) == 3:
        return Raster(bands, orientation=orientation)
    return Raster(bands[:-1], bands[-1], orientation=orientation)
