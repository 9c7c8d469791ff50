"""IVUS contours as binary Segmentations. A long pullback is cut into several, so that memory stays flat."""

import math
from collections.abc import Iterable, Iterator
from itertools import islice

import cv2
import numpy as np
from pydicom import Dataset, uid
from pydicom.sr.codedict import codes
from pydicom.sr.coding import Code
from pydicom.tag import Tag

from ....engine import Result
from ....engine.io.pixels import Polygons
from ....engine.result import NOTICE
from ...reporting.dicom.items import coded, dataset
from ...reporting.dicom.source import VERSION, Source

MAX_FRAMES, MAX_PIXELS = 256, 2**26  # of one Segmentation's source frames
_SEGMENTS = {
    "Wall": (codes.SCT.AnatomicalStructure, codes.SCT.BloodVessel),
    "Lumen": (codes.SCT.AnatomicalStructure, codes.SCT.LumenOfBloodVessel),
    "Plaque": (codes.SCT.MorphologicallyAbnormalStructure, codes.SCT.Plaque),
}
_SEGMENTATION = Code("113076", "DCM", "Segmentation")
_DIMENSIONS = (
    ("ReferencedSegmentNumber", "SegmentIdentificationSequence", "Segment"),
    ("TemporalPositionIndex", "FrameContentSequence", "Order in the pullback"),
)
_CONSTANTS = {
    "ImageType": ["DERIVED", "PRIMARY"],
    "SegmentationType": "BINARY",
    "SegmentsOverlap": "YES",
    "PhotometricInterpretation": "MONOCHROME2",
    "PresentationLUTShape": "IDENTITY",
    **{"SamplesPerPixel": 1, "BitsAllocated": 1, "BitsStored": 1, "HighBit": 0, "PixelRepresentation": 0},
    "ContentLabel": "UNVERIFIED",
    "ContentDescription": NOTICE,
    "DeviceSerialNumber": "none",
    **dict.fromkeys(("PatientOrientation", "ContentCreatorName")),  # validators want them present, if empty
}


def segmentations(source: Source, results: Iterable[Result], series_uid: str) -> Iterator[Dataset]:
    """Takes a source and its frames' results, and yields Segmentations of those that have contours."""
    outlined = (result for result in results if any(_contours(result).values()))
    size = min(MAX_FRAMES, max(MAX_PIXELS // math.prod(source.shape), 1))
    while part := list(islice(outlined, size)):
        yield _segmentation(source, part, series_uid)


def _contours(result: Result) -> dict[str, list[Polygons]]:
    return {
        "Wall": [result.wall] if result.wall else [],
        "Lumen": [result.lumen] if result.lumen else [],
        "Plaque": [region.polygons for region in result.regions],
    }


def _mask(result: Result, name: str, shape: tuple[int, int]) -> np.ndarray:
    mask = np.zeros(shape, np.uint8)
    for polygons in _contours(result)[name]:
        cv2.fillPoly(mask, [np.array(polygon, np.int32) for polygon in polygons], 1)
    return mask & ~_mask(result, "Lumen", shape) if name == "Wall" else mask  # the two share a contour


def _segmentation(source: Source, results: list[Result], series_uid: str) -> Dataset:
    """Returns one Segmentation: each segment's frames in turn."""
    names = list(_SEGMENTS) if any(result.lumen for result in results) else ["Plaque"]
    planes = [(segment, order, result) for segment in range(len(names)) for order, result in enumerate(results, 1)]
    masks, bits = (_mask(result, names[segment], source.shape) for segment, _, result in planes), bytearray()
    while eight := list(islice(masks, 8)):  # frames follow each other bit by bit, and eight end on a byte
        bits += np.packbits(eight, bitorder="little").tobytes()
    organisation, in_series = uid.generate_uid(), dataset(SeriesInstanceUID=source.series)
    in_series.ReferencedInstanceSequence = [source.reference()]
    made = source.derived(
        uid.SegmentationStorage,
        results[0].model["name"],
        Modality="SEG",
        SeriesInstanceUID=series_uid,
        SeriesNumber=9002,
        SeriesDescription="lesioncap segmentation, unverified",
        Rows=source.shape[0],
        Columns=source.shape[1],
        NumberOfFrames=len(planes),
        LossyImageCompression="01" if source.lossy else "00",
        SourceImageSequence=[source.reference()],
        ReferencedSeriesSequence=[in_series],
        SegmentSequence=[_segment(number, name, results[0]) for number, name in enumerate(names, 1)],
        DimensionOrganizationSequence=[dataset(DimensionOrganizationUID=organisation)],
        DimensionIndexSequence=[_dimension(organisation, *dimension) for dimension in _DIMENSIONS],
        SharedFunctionalGroupsSequence=[Dataset()],
        PerFrameFunctionalGroupsSequence=[_groups(source, segment + 1, order, r) for segment, order, r in planes],
        **_CONSTANTS,
    )
    made.add_new("PixelData", "OB", bytes(bits))
    return made


def _segment(number: int, name: str, result: Result) -> Dataset:
    model, (category, kind) = result.model["name"][:64], _SEGMENTS[name]
    family = coded(codes.DCM.ArtificialIntelligence)
    algorithm = dataset(AlgorithmFamilyCodeSequence=family, AlgorithmName=model, AlgorithmVersion=VERSION)
    return dataset(
        SegmentNumber=number,
        SegmentLabel=name,
        SegmentedPropertyCategoryCodeSequence=coded(category),
        SegmentedPropertyTypeCodeSequence=coded(kind),
        SegmentAlgorithmType="SEMIAUTOMATIC" if result.mask_supplied else "AUTOMATIC",
        SegmentAlgorithmName=model,
        SegmentationAlgorithmIdentificationSequence=[algorithm],
    )


def _dimension(organisation: str, index: str, group: str, label: str) -> Dataset:
    return dataset(
        DimensionOrganizationUID=organisation,
        DimensionIndexPointer=Tag(index),
        FunctionalGroupPointer=Tag(group),
        DimensionDescriptionLabel=label,
    )


def _groups(source: Source, segment: int, order: int, result: Result) -> Dataset:
    """Returns one frame's functional groups, which tie it to its segment and to its source frame."""
    image = source.reference(result.frame)
    image.SpatialLocationsPreserved = "YES"
    image.PurposeOfReferenceCodeSequence = coded(codes.DCM.SourceImageForImageProcessingOperation)
    derivation = dataset(SourceImageSequence=[image], DerivationCodeSequence=coded(_SEGMENTATION))
    return dataset(
        DerivationImageSequence=[derivation],
        FrameContentSequence=[dataset(TemporalPositionIndex=order, DimensionIndexValues=[segment, order])],
        SegmentIdentificationSequence=[dataset(ReferencedSegmentNumber=segment)],
    )
