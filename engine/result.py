"""What a frame comes back as. Coordinates are pixels of the upright source frame."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Literal

import msgspec
import numpy as np

from .families.colitis.fields import ColitisFields
from .families.ivus.fields import IvusFields, PlaqueFields
from .io.pixels import Polygons

NOTICE = "Research demonstration, not a medical device."


@dataclass(frozen=True)
class Grade:
    label: str
    probabilities: dict[str, float]
    supplied: str | None = None  # the caller's own grade, where it is not within `label`


@dataclass(frozen=True)
class _RegionFields:
    kind: str  # "bleeding", "ulceration", "evidence", "lesion" or "plaque" in the families that lesioncap ships
    box: list[int]  # left, top, right, bottom; the last two exclusive
    polygons: Polygons
    position: str  # where it lies, in words
    weight: float  # its share of all the regions, by heat or by area


@dataclass(frozen=True)
class Region(PlaqueFields, _RegionFields):
    pass


@dataclass(frozen=True)
class Token:
    text: str  # a word with the space before it: the texts join to the caption
    region: int | None  # an index into `regions`, or None for a word that rests on no region


@dataclass(frozen=True)
class _ResultFields:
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


@dataclass(frozen=True, kw_only=True)
class Result(IvusFields, ColitisFields, _ResultFields):
    """It has the fields of every family that lesioncap ships, null where they are another's.

    A further family adds its own in a subclass, which its pipeline names as `result_type`.
    """

    raw_caption: str | None = None  # the decoder's own text, before any rule
    finish_reason: Literal["end", "length"] | None = None  # "length": the token limit cut the caption short
    sampling: str | None = None  # such as "one frame every 5 s"; None where every frame was read
    pixel_aspect: float = 1.0  # a pixel's width over its height; a picture of the frame must be stretched by it
    timing_ms: dict[str, float] = dataclasses.field(default_factory=dict, compare=False)
    model: dict[str, Any] = dataclasses.field(default_factory=dict)
    # The model's map over `field`, from 0 to 1. For colitis it is Grad-CAM's.
    heat: np.ndarray | None = dataclasses.field(default=None, compare=False, repr=False)

    def to_dict(self) -> dict[str, Any]:
        """The `--json` record: every field but the heat map."""
        return msgspec.to_builtins({name: value for name, value in vars(self).items() if name != "heat"})
