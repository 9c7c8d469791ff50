"""An IVUS frame's areas as Structured Report content, and its contours as Segmentations."""

from collections.abc import Iterable, Iterator

from pydicom import Dataset
from pydicom.sr.codedict import codes
from pydicom.sr.coding import Code

from ....engine import Result
from ...reporting.dicom.content import DicomContent
from ...reporting.dicom.items import number_item
from ...reporting.dicom.source import Source
from .segmentation import segmentations

_PIXELS = Code("{pixels}", "UCUM", "pixels")


class IvusContent(DicomContent):
    procedure = codes.SCT.IntravascularUltrasound

    def measurements(self, result: Result) -> list[Dataset]:
        if not (vessel := result.vessel):
            return []
        return [
            _area(codes.DCM.VesselLumenCrossSectionalArea, vessel.lumen_area_px, vessel.lumen_area_mm2),
            _area(codes.DCM.EEMCrossSectionalArea, vessel.vessel_area_px, vessel.vessel_area_mm2),
            number_item(codes.DCM.PlaqueBurden, 100 * vessel.plaque_burden, codes.UCUM.Percent),
        ]

    def segmentations(self, source: Source, results: Iterable[Result], series_uid: str) -> Iterator[Dataset]:
        return segmentations(source, results, series_uid)


def _area(name: Code, pixels: int, mm2: float | None) -> Dataset:
    return number_item(name, pixels, _PIXELS) if mm2 is None else number_item(name, mm2, codes.UCUM.SquareMillimeter)
