"""What an image's metadata says of its geometry. Metadata that is odd or damaged never costs the pixels."""

import io
import re
import struct
import zlib
from collections.abc import Iterator
from contextlib import suppress

from PIL import ExifTags, Image

from .records import checked_aspect

_PNG, _JPEG = b"\x89PNG\r\n\x1a\n", b"\xff\xd8"
_PNG_PIXELS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND")
_JPEG_SEGMENT = re.compile(rb"\xff+([\xc0-\xd9\xdb-\xfe])(..)", re.DOTALL)  # any before the scan, and its length
_JPEG_COLOURS = re.compile(rb"JFIF.{10}|Adobe.{7}", re.DOTALL)  # they say which colour space the samples are in


def orientation(image: Image.Image) -> int:
    """Returns the EXIF orientation, from 1 to 8. It is 1 where there is none that can be read, as in a viewer."""
    with suppress(Exception):  # Pillow's EXIF parser raises many kinds
        if (value := image.getexif().get(ExifTags.Base.Orientation, 1)) in range(2, 9):
            return int(value)
    return 1


def stored_aspect(image: Image.Image) -> float:
    """Returns a stored pixel's width over its height, from the resolutions across and down."""
    for key in ("jfif_density", "aspect", "resolution", "dpi"):
        with suppress(KeyError, TypeError, ValueError, ArithmeticError):
            across, down = image.info[key]
            return checked_aspect(float(down) / float(across))
    return 1.0


def with_less_metadata(data: bytes) -> Iterator[io.BytesIO]:
    """Yields a PNG or JPEG file with only the metadata on its geometry, and then with none. Others give nothing."""
    for geometry in (True, False):
        if data.startswith(_PNG):
            yield io.BytesIO(_PNG + b"".join(_png_chunks(data, geometry)))
        elif data.startswith(_JPEG):
            yield io.BytesIO(_JPEG + b"".join(_jpeg_segments(data, geometry)))


def _png_chunks(data: bytes, geometry: bool) -> Iterator[bytes]:
    at = len(_PNG)
    while at + 8 <= len(data):
        length, kind = struct.unpack_from(">I4s", data, at)
        chunk, at = data[at : at + length + 12], at + length + 12
        wanted = geometry and (kind == b"eXIf" or (kind, length) == (b"pHYs", 9))
        if kind in _PNG_PIXELS or (wanted and zlib.crc32(chunk[4:-4]) == int.from_bytes(chunk[-4:])):
            yield chunk


def _jpeg_segments(data: bytes, geometry: bool) -> Iterator[bytes]:
    at = len(_JPEG)
    while found := _JPEG_SEGMENT.match(data, at):
        at = found.start(2) + int.from_bytes(found[2])
        is_metadata, body = found[1] >= b"\xe0", data[found.end() : at]
        if not is_metadata or _JPEG_COLOURS.match(body) or (geometry and body.startswith(b"Exif")):
            yield data[found.start() : at]
    yield data[at:]
