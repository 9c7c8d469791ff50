"""One frame, as `card` in viewer/card.js takes it."""

import base64
from typing import Any

import cv2
import numpy as np

from ....engine import Result
from ....engine.frames import Frame
from ..overlay import Backdrop, region_colour
from ..reporter import Reporter
from ..text import area, printable

PICTURE_SIDE = 1280
_QUALITY = 88
_SHRINK = 0.8


def jpeg(pixels: np.ndarray, quality: int = _QUALITY) -> bytes:
    """Returns an RGB picture as a JPEG file's bytes."""
    return cv2.imencode(".jpg", cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR), [cv2.IMWRITE_JPEG_QUALITY, quality])[
        1
    ].tobytes()


def geometry(frame: Frame) -> dict[str, Any]:
    """Returns the size in which a frame's record gives coordinates, and its pixels' width over their height."""
    return {"size": frame.pixels.shape[1::-1], "aspect": frame.pixel_aspect}


def picture(frame: Frame, most_bytes: int = 250_000, side: int = PICTURE_SIDE) -> dict[str, Any]:
    """Returns a frame as a JPEG, which is shrunk until it fits `most_bytes`, with its geometry."""
    while len(data := jpeg((shown := Backdrop.of(frame, (1, side))).pixels)) > most_bytes and side > 64:
        side = int(max(shown.pixels.shape) * min(_SHRINK, (most_bytes / len(data)) ** 0.5))
    return {"url": f"data:image/jpeg;base64,{base64.b64encode(data).decode()}", **geometry(frame)}


def card(result: Result, reporter: Reporter, drawn: dict[str, Any] | None, title: str) -> dict[str, Any]:
    """Returns one frame's part of a page. `drawn` is its picture."""
    outlines: list[dict[str, Any]] = [
        {"name": contour.name, "polygons": contour.polygons, "colour": contour.colour}
        for contour in reporter.contours(result)
    ]
    for index, region in enumerate(result.regions):
        size = "" if region.area_px is None else f", {area(region.area_px, region.area_mm2)}"
        name, polygons = f"{region.kind}, {region.position}{size}", reporter.outline(result, region)
        outlines.append({"name": name, "polygons": polygons, "colour": region_colour(index), "region": index})
    grades = []
    if grade := result.grade:
        for label, share in grade.probabilities.items():
            grades.append({"name": reporter.grade_name(label), "share": share, "chosen": label == grade.label})
    return {
        "title": printable(title),
        "record": result.to_dict(),
        "measurements": [[figure.label, figure.value] for figure in reporter.measurements(result)],
        "remarks": reporter.remarks(result),
        "outlines": outlines,
        "grades": grades,
        "picture": drawn,
    }
