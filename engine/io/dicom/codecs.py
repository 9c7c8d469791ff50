"""One compressed frame to its stored values.

imagecodecs has libjpeg-turbo, CharLS, OpenJPEG and libjxl. pydicom's plugins lack JPEG XL, and one is under the GPL.
"""

import struct
from typing import Any

import imagecodecs
import numpy as np
from pydicom import uid
from pydicom.encaps import encapsulate
from pydicom.pixels import get_decoder
from pydicom.pixels.utils import _get_jpg_parameters

JPEG_XL = {f"1.2.840.10008.1.2.4.{number}" for number in (110, 111, 112)}
SYNTAXES = {
    uid.RLELossless,
    *uid.JPEGTransferSyntaxes,
    *uid.JPEGLSTransferSyntaxes,
    *uid.JPEG2000TransferSyntaxes,
    *JPEG_XL,
}
_J2K_SIZE, _END_OF_IMAGE, _START_OF_SCAN = b"\xff\x4f\xff\x51", b"\xff\xd9", b"\xff\xda"


def decode(stream: bytes, syntax: uid.UID, options: dict[str, Any]) -> tuple[np.ndarray, str]:
    """Returns a compressed frame's values and their photometric interpretation. Damage raises an exception.

    A stream has its own layout, so Planar Configuration is ignored (PS3.5 8.2). It states its own size too, which must
    be the header's before it is decoded, or it would get round the limit on that.
    """
    size, stated = (options["rows"], options["columns"]), str(options["photometric_interpretation"])
    if syntax == uid.RLELossless:
        decoder = get_decoder(syntax)
        return decoder.as_array(encapsulate([stream]), index=0, raw=True, decoding_plugin="pydicom", **options)[
            0
        ], stated
    if syntax in JPEG_XL:
        shape = (*size, 3) if options["samples_per_pixel"] == 3 else size
        pixels = imagecodecs.jpegxl_decode(stream, out=np.empty(shape, "u1" if options["bits_stored"] <= 8 else "u2"))
        lossless = stated == "YBR_FULL" and syntax.endswith("110")
        return pixels, stated if pixels.ndim == 2 or lossless else "RGB"
    if syntax in uid.JPEG2000TransferSyntaxes:
        return _jpeg_2000(stream, size, stated)
    markers = _get_jpg_parameters(stream)
    _require((markers.get("height"), markers.get("width")) == size)
    if syntax in uid.JPEGLSTransferSyntaxes:
        return imagecodecs.jpegls_decode(stream), stated
    if stream.rfind(_END_OF_IMAGE) > stream.rfind(_START_OF_SCAN):
        return _jpeg(stream, syntax, markers, stated)
    # libjpeg fills in a scan that is cut short. One that lacks only its end marker reads the same whatever follows it.
    one, other = (_jpeg(stream + 64 * filler + _END_OF_IMAGE, syntax, markers, stated) for filler in (b"\0", b"\x55"))
    _require(np.array_equal(one[0], other[0]))
    return one


def _jpeg_2000(stream: bytes, size: tuple[int, int], stated: str) -> tuple[np.ndarray, str]:
    right, bottom, left, top = struct.unpack_from(">4I", stream, stream.index(_J2K_SIZE) + 8)
    _require((bottom - top, right - left) == size)
    return imagecodecs.jpeg2k_decode(stream, planar=False), stated


def _jpeg(stream: bytes, syntax: uid.UID, markers: dict[str, Any], stated: str) -> tuple[np.ndarray, str]:
    if markers["components"] == 1:
        return imagecodecs.jpeg8_decode(stream), stated
    if syntax in (uid.JPEGLossless, uid.JPEGLosslessSV1):
        return imagecodecs.jpeg8_decode(stream, colorspace="RGB", outcolorspace="RGB"), stated  # as stored
    # Headers often misname a lossy stream's colours, so its own markers decide where it has any.
    marked = any(marker.startswith((b"JFIF", b"Adobe")) for marker in markers.get("app", {}).values())
    marked = marked or bytes(markers["component_ids"]) == b"RGB"
    space = None if marked else "RGB" if stated == "RGB" else "YCbCr"
    return imagecodecs.jpeg8_decode(stream, colorspace=space, outcolorspace="RGB"), "RGB"


def _require(sound: bool) -> None:
    if not sound:
        raise ValueError("The frame is damaged.")
