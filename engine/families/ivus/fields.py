"""PlaqueCap's own options and result fields."""

from dataclasses import dataclass
from typing import TypedDict

from ...frames import Source
from ...io.pixels import Polygons


class IvusOptions(TypedDict, total=False):
    mask: Source | None  # in place of the segmenter's


@dataclass(frozen=True)
class Arc:
    """Clockwise about the lumen's centre, with 12 o'clock at the top of the frame."""

    start: int  # o'clock
    end: int
    degrees: int  # 360 for a plaque that runs all round


@dataclass(frozen=True)
class Vessel:
    """Millimetres are given only where the scale is known."""

    lumen_area_px: int
    vessel_area_px: int  # all within the outer contour
    plaque_burden: float  # the wall's share of the vessel's area
    lumen_area_mm2: float | None = None
    vessel_area_mm2: float | None = None


@dataclass(frozen=True)
class PlaqueFields:
    """Of a region."""

    caption: str | None = None
    arc: Arc | None = None
    area_px: int | None = None
    area_mm2: float | None = None


@dataclass(frozen=True, kw_only=True)
class IvusFields:
    wall: Polygons | None = None  # all between the lumen and the outer contour
    lumen: Polygons | None = None
    vessel: Vessel | None = None
    mm_per_pixel: list[float] | None = None  # across and down
    scale_source: str | None = None  # "supplied", or the keyword of the DICOM attribute that gave the scale
    scale_problem: str | None = None  # why a scale that was given is not used
    doubt: str | None = None  # why the contours, and so every measurement, may be wrong
    mask_supplied: bool | None = None  # the contours are the caller's, and not the segmenter's
