"""A Measurement Report (TID 1500): the summary, then a group for each of the key frames and a sample of the rest."""

from collections.abc import Callable

import numpy as np
from highdicom import sr
from pydicom import Dataset
from pydicom.sr.codedict import codes
from pydicom.sr.coding import Code
from pydicom.uid import generate_uid

from ....engine import Result
from ....engine.result import NOTICE, Region
from ..reporter import Reporter
from ..study import Point, Series
from .content import IMAGING_PROCEDURE, SCHEME, text_item
from .source import EQUIPMENT

MAX_GROUPS = 50  # frames; every frame's result is in the records


def structured_report(
    source: Dataset, series: Series, result: Callable[[Point], Result], reporter: Reporter, series_uid: str, number: int
) -> Dataset:
    """Returns the report on one source file's series. `result` finds a point's whole result.

    `series_uid` and `number` are the new object's own series and instance number.
    """
    results = {point: result(point) for point in series.sample(MAX_GROUPS)}
    about = next(iter(results.values())).model
    model, notices = about["name"], [*filter(None, [about.get("caveat")]), NOTICE]
    algorithm = sr.AlgorithmIdentification(model, EQUIPMENT["software_versions"])
    counts = series.summary()["frames"]
    tally = f"Frames: {counts['ok']} judged, {counts['unsuitable']} unsuitable, {counts['error']} unreadable."
    summary = _group(source, "Summary", algorithm, None)
    summary[0].ContentSequence.append(
        text_item(codes.DCM.Conclusion, " ".join([*series.conclusions(), tally, *notices]))
    )
    groups = [summary]
    for point, found in results.items():
        groups.append(_frame(source, found, reporter, series.key_frames.get(point), algorithm))
    device = sr.DeviceObserverIdentifyingAttributes(
        generate_uid(entropy_srcs=["lesioncap", model]), manufacturer_name="lesioncap", model_name=model
    )
    content = sr.MeasurementReport(
        sr.ObservationContext(observer_device_context=sr.ObserverContext(codes.DCM.Device, device)),
        reporter.dicom().procedure if series.judged else IMAGING_PROCEDURE,
        groups,
        title=codes.DCM.ImagingMeasurementReport,
    )
    report = sr.ComprehensiveSR(
        [source],
        content[0],
        series_uid,
        9001,
        generate_uid(),
        number,
        is_complete=not counts["error"],
        is_verified=False,
        manufacturer_model_name=model[:64],
        series_description="lesioncap report, unverified",
        **EQUIPMENT,
    )
    scheme = Dataset()
    scheme.CodingSchemeDesignator, scheme.CodingSchemeName = SCHEME, "lesioncap"
    report.CodingSchemeIdentificationSequence = [scheme]
    return report


def _frame(
    source: Dataset, result: Result, reporter: Reporter, why: str | None, algorithm: sr.AlgorithmIdentification
) -> sr.MeasurementsAndQualitativeEvaluations:
    """Returns one frame's measurement group. `why` is the reason that it is a key frame, if it is one."""
    frames = [result.frame + 1] if source.NumberOfFrames > 1 else None  # DICOM counts from 1
    group = _group(source, f"Frame {result.frame + 1}" + (f", {why}" if why else ""), algorithm, frames)
    items = group[0].ContentSequence
    items.append(text_item(codes.DCM.Finding, result.caption or f"Unsuitable: {result.reason}"))
    items.extend(text_item(codes.DCM.Comment, remark) for remark in reporter.remarks(result))
    items.extend(reporter.dicom().measurements(result))
    for region in result.regions:
        items.extend(_outlines(source, region, frames))
    return group


def _group(
    source: Dataset, name: str, algorithm: sr.AlgorithmIdentification, frames: list[int] | None
) -> sr.MeasurementsAndQualitativeEvaluations:
    return sr.MeasurementsAndQualitativeEvaluations(
        sr.TrackingIdentifier(generate_uid(), name),
        algorithm_id=algorithm,
        source_images=[sr.SourceImageForMeasurementGroup(source.SOPClassUID, source.SOPInstanceUID, frames)],
    )


def _outlines(source: Dataset, region: Region, frames: list[int] | None) -> list[sr.ContentItem]:
    name = Code(region.kind.upper(), SCHEME, f"Outline of {region.kind}")
    items: list[sr.ContentItem] = []
    for polygon in region.polygons:
        points = np.array([*polygon, polygon[0]], float) + 0.5  # closed; DICOM's origin is a pixel's corner
        outline = sr.ScoordContentItem(name, "POLYLINE", points, relationship_type="CONTAINS")
        image = sr.SourceImageForRegion(source.SOPClassUID, source.SOPInstanceUID, frames)
        outline.ContentSequence = sr.ContentSequence([image])
        items.append(outline)
    return items
