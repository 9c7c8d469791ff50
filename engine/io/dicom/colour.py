"""Stored values to 8-bit RGB, as a viewer would show them."""

from contextlib import suppress

import cv2
import numpy as np
from pydicom import Dataset
from pydicom.pixels import apply_color_lut, apply_modality_lut, apply_voi

from ...errors import InputError
from ..depth import to_8_bits
from .attributes import attribute, functional_group, integer, number, sequence

_GREY = ("MONOCHROME1", "MONOCHROME2")
_RGB = ("RGB", "YBR_ICT", "YBR_RCT")  # a JPEG 2000 decoder has undone these two
_FROM_YBR = np.array([[1, 0, 1.402], [1, -0.344136, -0.714136], [1, 1.772, 0]])  # PS3.3 C.7.6.3.1.2


def _affine(gains: tuple[float, ...], zero: tuple[int, ...]) -> np.ndarray:
    matrix = _FROM_YBR * gains
    return np.column_stack([matrix, -matrix @ zero])


_FULL, _PARTIAL = _affine((1, 1, 1), (0, 128, 128)), _affine((255 / 219, 255 / 224, 255 / 224), (16, 128, 128))
_YBR = {"YBR_FULL": _FULL, "YBR_FULL_422": _FULL, "YBR_PARTIAL_422": _PARTIAL, "YBR_PARTIAL_420": _PARTIAL}


class Colours:
    def __init__(self, header: Dataset) -> None:
        stated = header.PhotometricInterpretation
        if stated not in (*_GREY, *_RGB, *_YBR, "PALETTE COLOR"):
            raise InputError("its photometric interpretation is not grey, palette, RGB or YBR")
        self._header = header
        self._bits, self._signed = integer(header, "BitsStored"), bool(header.get("PixelRepresentation"))
        self._palette = _palette(header) if stated == "PALETTE COLOR" else None

    def rgb(self, pixels: np.ndarray, interpretation: str, frame: int) -> np.ndarray:
        """Returns that frame's stored values as uint8 (height, width, 3)."""
        if (pixels.shape[2:] or (1,)) != ((1,) if interpretation in (*_GREY, "PALETTE COLOR") else (3,)):
            raise ValueError("The samples do not fit the photometric interpretation.")
        if self._palette is not None:
            return self._palette.take(pixels, axis=0, mode="clip")
        if self._signed and pixels.dtype.kind == "u":  # JPEG knows no sign
            half = 2 ** (self._bits - 1)
            pixels = ((pixels.astype(np.int32) + half) & (2 * half - 1)) - half
        # 8-bit values are ready to show, and a window would make them differ from the same frame as a PNG.
        shown = _values_of_interest(pixels, self._header, frame) if interpretation in _GREY and self._bits > 8 else None
        pixels = self._over_its_bits(pixels) if shown is None else _bytes(255 * shown)
        if interpretation in _YBR:
            return _bytes(cv2.transform(pixels.astype(np.float32), _YBR[interpretation]))
        if interpretation in _GREY:
            inverse = interpretation == "MONOCHROME1" or attribute(self._header, "PresentationLUTShape") == "INVERSE"
            return cv2.cvtColor(255 - pixels if inverse else pixels, cv2.COLOR_GRAY2RGB)
        return np.ascontiguousarray(pixels)

    def _over_its_bits(self, pixels: np.ndarray) -> np.ndarray:
        if self._bits == 8 and pixels.dtype == np.uint8:
            return pixels
        if self._bits == 16 and pixels.min() >= 0:  # which is often said of fewer
            return to_8_bits(pixels.astype(np.uint16))
        lowest = -(2 ** (self._bits - 1)) if self._signed else 0
        return _bytes((pixels.astype(np.float32) - lowest) * (255 / (2**self._bits - 1)))


def _bytes(values: np.ndarray) -> np.ndarray:
    return np.rint(values.clip(0, 255, out=values), out=values).astype(np.uint8)


def _values_of_interest(pixels: np.ndarray, header: Dataset, frame: int) -> np.ndarray | None:
    """Returns grey values through the first window or VOI LUT (PS3.3 C.11.2), with black at 0 and white at 1.

    It returns None where the frame has neither, or only a damaged one.
    """
    voi = functional_group(header, "FrameVOILUTSequence", frame)
    centre, width = number(voi, "WindowCenter"), number(voi, "WindowWidth")
    with suppress(Exception):  # pydicom raises many kinds for a damaged table
        values = apply_modality_lut(pixels, functional_group(header, "PixelValueTransformationSequence", frame))
        if centre is not None and width is not None and width > 0:
            return _windowed(values.astype(np.float32), centre, width, attribute(voi, "VOILUTFunction"))
        if tables := sequence(voi, "VOILUTSequence"):
            entries, first, _ = tables[0].LUTDescriptor
            holder = Dataset()
            holder.file_meta, holder.VOILUTSequence = header.file_meta, tables
            table = apply_voi(first + np.arange(entries or 2**16), holder)
            # By its values, since tables often have fewer bits than their descriptor gives.
            shades = table / np.float32(2 ** max(int(table.max()).bit_length(), 1) - 1)
            return shades.take(values.astype(np.int64) - first, mode="clip")
    return None


def _windowed(values: np.ndarray, centre: float, width: float, function: object) -> np.ndarray:
    if function == "SIGMOID":
        return 0.5 + np.tanh(2 * (values - centre) / width) / 2
    if function == "LINEAR_EXACT" or width <= 1:
        return (values - centre) / width + 0.5
    return (values - centre + 0.5) / (width - 1) + 0.5


def _palette(header: Dataset) -> np.ndarray:
    """uint8 (stored values, 3)."""
    table = apply_color_lut(np.arange(2 ** min(header.BitsStored, 16)), header)[:, :3]
    if "RedPaletteColorLookupTableData" in header and not header.file_meta.TransferSyntaxUID.is_little_endian:
        table = table.byteswap()
    return (table >> 8 if table.max() > 255 else table).astype(np.uint8)  # some writers put 8 bits in 16
