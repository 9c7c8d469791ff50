"""What a frame comes back as. Coordinates are pixels of the upright source frame."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Literal

import msgspec
import numpy as np

NOTICE = "Research demonstration, not a medical device."


@dataclass(frozen=True)
class Grade:
    label: str
    probabilities: dict[str, float]


@dataclass(frozen=True)
class Region:
    kind: Literal["evidence", "lesion"]
    box: list[int]  # left, top, right, bottom; the last two exclusive
    polygons: list[list[list[int]]]  # contours, filled by the even-odd rule
    position: str  # where its centroid lies, in thirds of the field
    weight: float  # its share of the regions' heat
    caption: str | None = None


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
    timing_ms: dict[str, float] = dataclasses.field(default_factory=dict, compare=False)
    model: dict[str, Any] = dataclasses.field(default_factory=dict)
    # The Grad-CAM map over `field`, from 0 to 1.
    heat: np.ndarray | None = dataclasses.field(default=None, compare=False, repr=False)

    def to_dict(self) -> dict[str, Any]:
        """The `--json` record: every field but the heat map."""
        return msgspec.to_builtins({name: value for name, value in vars(self).items() if name != "heat"})
