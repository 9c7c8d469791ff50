"""What the image, video and DICOM readers return, and the size limit that they share."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from ..errors import InputError
from .signatures import Kind

MAX_PIXELS = 64_000_000  # about twice an 8K frame
_MAX_ASPECT = 3.1  # no standard's pixel is more oblong

ColourMatrix = Literal["bt601", "bt709", "bt2020"]


@dataclass(frozen=True)
class Scale:
    """The size of a pixel within a box of the frame: left, top, right, bottom, the last two exclusive."""

    mm_per_pixel: tuple[float, float]  # across and down
    box: tuple[int, int, int, int] | None = None  # None is the whole frame
    source: str = field(default="supplied", compare=False)  # by the caller, or else the DICOM attribute's keyword


@dataclass(frozen=True)
class Pullback:
    """A catheter drawn back by a motor, between two times of the recording."""

    mm_per_s: float
    start_s: float
    stop_s: float

    def position_mm(self, time_s: float) -> float:
        """Returns how far the catheter has been drawn back at that time."""
        return self.mm_per_s * (min(max(time_s, self.start_s), self.stop_s) - self.start_s)


@dataclass(frozen=True)
class Contents:
    """What a file's header says, without a frame decoded."""

    kind: Kind | None
    frames: int = 1  # 0 for a DICOM object that is no image; for a video, it may be an estimate
    duration_s: float | None = None
    series: str = ""  # equal within a DICOM series; a digest, so that no identifier travels with it
    number: int = 0  # its place in that series
    pullback: Pullback | None = None
    patient: str = ""  # such a digest too; empty where the header names none
    instance: str = ""  # and of this one object


@dataclass(frozen=True)
class Decoded:
    """One decoded frame. `pixels` is None where this frame alone is damaged."""

    index: int
    pixels: np.ndarray | None
    time_s: float | None = None
    scales: tuple[Scale, ...] = ()
    pixel_aspect: float = 1.0  # a pixel's width over its height


def checked_aspect(ratio: float) -> float:
    """Returns a pixel's stated width over its height, or 1 where that is only rounding or cannot be true."""
    return ratio if 1 / _MAX_ASPECT < ratio < _MAX_ASPECT and abs(ratio - 1) > 0.005 else 1.0


def check_size(width: int, height: int) -> None:
    """Raises `InputError` for a frame that is empty or over the pixel limit."""
    if not 0 < width * height <= MAX_PIXELS:
        raise InputError(f"A frame has 1 to {MAX_PIXELS:,} pixels, and this one is {width} x {height}.")
