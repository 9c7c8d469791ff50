"""What a frame comes back as. Coordinates are pixels of the upright source frame."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Literal

import msgspec
import numpy as np

NOTICE = "Research demonstration, not a medical device."

Polygons = list[list[list[int]]]  # contours of (x, y) points, filled by the even-odd rule


@dataclass(frozen=True)
class Grade:
    label: str
    probabilities: dict[str, float]
    supplied: str | None = None  # the caller's own grade, where it is not within `label`


@dataclass(frozen=True)
class Arc:
    """Clockwise about the lumen's centre, with 12 o'clock at the top of the frame."""

    start: int  # o'clock
    end: int
    degrees: int  # 360 for a plaque that runs all round


@dataclass(frozen=True)
class Region:
    kind: Literal["evidence", "lesion", "plaque"]
    box: list[int]  # left, top, right, bottom; the last two exclusive
    polygons: Polygons
    position: str  # where its centroid lies, in thirds of the field; for a plaque, its arc in words
    weight: float  # its share of the regions' heat, or of the plaques' area
    caption: str | None = None  # this and the rest are a plaque's
    arc: Arc | None = None
    area_px: int | None = None
    area_mm2: float | None = None


@dataclass(frozen=True)
class Vessel:
    """Millimetres are given only where the scale is known."""

    lumen_area_px: int
    vessel_area_px: int  # all within the outer contour
    plaque_burden: float  # the wall's share of the vessel's area
    lumen_area_mm2: float | None = None
    vessel_area_mm2: float | None = None


@dataclass(frozen=True)
class Token:
    text: str  # a word with the space before it: the texts join to the caption
    region: int | None  # an index into `regions`


@dataclass(frozen=True)
class Result:
    source: str | None
    frame: int
    status: Literal["ok", "unsuitable", "error"]
    reason: str | None = None
    caption: str | None = None
    grade: Grade | None = None
    regions: list[Region] = dataclasses.field(default_factory=list)  # heaviest first
    tokens: list[Token] = dataclasses.field(default_factory=list)
    token_ids: list[int] = dataclasses.field(default_factory=list)  # the decoder's own, before formatting
    field: list[int] | None = None  # the box of the frame that was judged
    time_s: float | None = None  # from the start of a video or a pullback
    findings: dict[str, str] | None = None  # those that the caller supplied
    wall: Polygons | None = None  # all between the lumen and the outer contour
    lumen: Polygons | None = None
    vessel: Vessel | None = None
    mm_per_pixel: list[float] | None = None  # across and down
    timing_ms: dict[str, float] = dataclasses.field(default_factory=dict, compare=False)
    model: dict[str, Any] = dataclasses.field(default_factory=dict)
    # The Grad-CAM map over `field`, from 0 to 1.
    heat: np.ndarray | None = dataclasses.field(default=None, compare=False, repr=False)

    def to_dict(self) -> dict[str, Any]:
        """The `--json` record: every field but the heat map."""
        return msgspec.to_builtins({name: value for name, value in vars(self).items() if name != "heat"})
