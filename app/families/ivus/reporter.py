"""How PlaqueCap's contours and areas are reported."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import cv2
import numpy as np

from ....engine import Result
from ....engine.families.regions import fill_polygons, trace
from ....engine.io.pixels import Polygons
from ....engine.result import Region
from ...reporting.reporter import Contour, Demo, Measurement, Reporter
from ...reporting.text import area, as_phrase
from .basis import basis
from .summary import VesselSeries

if TYPE_CHECKING:
    from ...reporting.dicom.content import DicomContent

_ORANGE, _PINK = (255, 160, 60), (255, 110, 200)
_INSET = 0.04  # of the vessel's width


class IvusReporter(Reporter):
    series_type = VesselSeries
    subject = "intravascular ultrasound (IVUS) frames"
    glossary = "Plaque burden is the wall's share of all that lies within the outer contour."

    def verdict(self, result: Result) -> str:
        if not (vessel := result.vessel):
            return "plaque" if result.regions else "no plaque"
        figures = f"lumen {area(vessel.lumen_area_px, vessel.lumen_area_mm2)}, burden {vessel.plaque_burden:.0%}"
        return f"{figures}, in doubt" if result.doubt else figures

    def measurements(self, result: Result) -> list[Measurement]:
        if not (vessel := result.vessel):
            return []
        return [
            Measurement("lumen", "Lumen area", area(vessel.lumen_area_px, vessel.lumen_area_mm2)),
            Measurement("vessel", "Vessel area", area(vessel.vessel_area_px, vessel.vessel_area_mm2)),
            Measurement("plaque burden", "Plaque burden", f"{vessel.plaque_burden:.0%}"),
        ]

    def remarks(self, result: Result) -> list[str]:
        doubt = [f"the contours are in doubt: {as_phrase(result.doubt)}"] if result.doubt else []
        return [*super().remarks(result), *doubt, *map(as_phrase, basis(result))]

    def columns(self, labels: Sequence[str]) -> list[str]:
        areas = ["lumen_area_mm2", "vessel_area_mm2", "lumen_area_px", "vessel_area_px", "plaque_burden"]
        return [
            "position_mm",
            *areas,
            "mm_per_pixel_x",
            "mm_per_pixel_y",
            "scale_source",
            "scale_problem",
            "mask_supplied",
            "doubt",
        ]

    def cells(self, record: dict[str, Any]) -> dict[str, Any]:
        across, down = record["mm_per_pixel"] or (None, None)
        return (record["vessel"] or {}) | {"mm_per_pixel_x": across, "mm_per_pixel_y": down}

    def contours(self, result: Result) -> list[Contour]:
        if not (result.wall and result.lumen):
            return []
        outer = max(result.wall, key=lambda polygon: cv2.contourArea(np.array(polygon, np.int32)))
        return [Contour("outer contour", [outer], _ORANGE), Contour("lumen", result.lumen, _PINK)]

    def outline(self, result: Result, region: Region) -> Polygons:
        """A plaque is bounded by the lumen and the outer contour, so its outline is drawn a little inside both."""
        if not result.vessel:
            return region.polygons
        inset = max(round(_INSET * result.vessel.vessel_area_px**0.5), 1)
        origin = np.array(region.box[:2]) - 1
        size = np.array(region.box[2:]) - origin + 1
        pixels = fill_polygons([(polygon - origin).tolist() for polygon in region.polygons], tuple(size[::-1]))
        inner = cv2.distanceTransform(pixels.view(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_5) > inset
        left, top, right, bottom = np.r_[origin, origin + size].tolist()
        return trace(inner, (left, top, right, bottom))[1] or region.polygons

    def dicom(self) -> "DicomContent":
        from .dicom import IvusContent

        return IvusContent()


PLAQUECAP = IvusReporter(Demo("plaquecap-"))
