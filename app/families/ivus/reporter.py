"""How PlaqueCap's contours and areas are reported."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ....engine import Result
from ...reporting.reporter import Contour, Demo, Reporter
from ...reporting.text import area, as_phrase
from .basis import basis
from .summary import VesselSeries

if TYPE_CHECKING:
    from ...reporting.dicom.content import DicomContent

_ORANGE, _PINK = (255, 160, 60), (255, 110, 200)


class IvusReporter(Reporter):
    series_type = VesselSeries

    def remarks(self, result: Result) -> list[str]:
        found, bases = super().remarks(result), map(as_phrase, basis(result))
        if not (vessel := result.vessel):
            return [*found, *bases]
        lumen = area(vessel.lumen_area_px, vessel.lumen_area_mm2)
        whole = area(vessel.vessel_area_px, vessel.vessel_area_mm2)
        return [*found, f"lumen {lumen}, vessel {whole}, plaque burden {vessel.plaque_burden:.0%}", *bases]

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
        ]

    def cells(self, record: dict[str, Any]) -> dict[str, Any]:
        across, down = record["mm_per_pixel"] or (None, None)
        return (record["vessel"] or {}) | {"mm_per_pixel_x": across, "mm_per_pixel_y": down}

    def contours(self, result: Result) -> list[Contour]:
        both = Contour("wall", result.wall or [], _ORANGE), Contour("lumen", result.lumen or [], _PINK)
        return [contour for contour in both if contour.polygons]

    def dicom(self) -> "DicomContent":
        from .dicom import IvusContent

        return IvusContent()


PLAQUECAP = IvusReporter(Demo("plaquecap-"))
