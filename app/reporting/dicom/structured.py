"""A Measurement Report (TID 1500): the summary, then a group for each of the key frames and a sample of the rest."""

from collections.abc import Callable

from pydicom import Dataset
from pydicom.sr.codedict import codes
from pydicom.sr.coding import Code
from pydicom.uid import ComprehensiveSRStorage, generate_uid

from ....engine import Result
from ....engine.result import NOTICE
from ..reporter import Reporter
from ..series import Point, Series
from .content import IMAGING_PROCEDURE, SCHEME
from .items import (
    CONTEXT,
    MODIFIER,
    code_item,
    container_item,
    dataset,
    image_item,
    outline_item,
    text_item,
    uid_item,
)
from .source import VERSION, Source

MAX_GROUPS = 50  # frames; every frame's result is in the records
_ENGLISH, _SOURCE = Code("en-US", "RFC5646", "English (United States)"), Code("260753009", "SCT", "Source")


def structured_report(
    source: Source, series: Series, result: Callable[[Point], Result], reporter: Reporter, series_uid: str, number: int
) -> Dataset:
    """Returns the report on one source file's series. `result` finds a point's whole result.

    `series_uid` and `number` are the new object's own series and instance number.
    """
    results = {point: result(point) for point in series.sample(MAX_GROUPS)}
    about = next(iter(results.values())).model
    model, notices = about["name"], [*filter(None, [about.get("caveat")]), NOTICE]
    counts = series.summary()["frames"]
    tally = f"Frames: {counts['ok']} judged, {counts['unsuitable']} unsuitable, {counts['error']} unreadable."
    conclusion = text_item(codes.DCM.Conclusion, " ".join([*series.conclusions(), tally, *notices]))
    groups = [_group("Summary", model, source.reference(), [conclusion])]
    for point, found in results.items():
        name = ", ".join(filter(None, [f"Frame {found.frame + 1}", series.key_frames.get(point)]))
        groups.append(_group(name, model, source.reference(found.frame), _frame_items(source, found, reporter)))
    procedure = reporter.dicom().procedure if series.judged else IMAGING_PROCEDURE
    items = [*_context(model, procedure), container_item(codes.DCM.ImagingMeasurements, groups)]
    root = container_item(codes.DCM.ImagingMeasurementReport, items, template="1500")
    del root.RelationshipType

    in_series = dataset(SeriesInstanceUID=source.series, ReferencedSOPSequence=[source.reference()])
    evidence = dataset(StudyInstanceUID=source.study.StudyInstanceUID, ReferencedSeriesSequence=[in_series])
    report = source.derived(
        ComprehensiveSRStorage,
        model,
        Modality="SR",
        SeriesInstanceUID=series_uid,
        SeriesNumber=9001,
        SeriesDescription="lesioncap report, unverified",
        InstanceNumber=number,
        CompletionFlag="PARTIAL" if counts["error"] else "COMPLETE",
        VerificationFlag="UNVERIFIED",
        PreliminaryFlag="PRELIMINARY",
        CurrentRequestedProcedureEvidenceSequence=[evidence],
        CodingSchemeIdentificationSequence=[dataset(CodingSchemeDesignator=SCHEME, CodingSchemeName="lesioncap")],
        ReferencedPerformedProcedureStepSequence=[],
        PerformedProcedureCodeSequence=[],
    )
    report.update(root)
    return report


def _context(model: str, procedure: Code) -> list[Dataset]:
    """Returns the items that open the report: its language, the model as its observer, and the procedure."""
    return [
        code_item(codes.DCM.LanguageOfContentItemAndDescendants, _ENGLISH, MODIFIER),
        code_item(codes.DCM.ObserverType, codes.DCM.Device, CONTEXT),
        uid_item(codes.DCM.DeviceObserverUID, generate_uid(entropy_srcs=["lesioncap", model])),
        text_item(codes.DCM.DeviceObserverManufacturer, "lesioncap", CONTEXT),
        text_item(codes.DCM.DeviceObserverModelName, model, CONTEXT),
        code_item(codes.DCM.ProcedureReported, procedure, MODIFIER),
    ]


def _group(name: str, model: str, reference: Dataset, items: list[Dataset]) -> Dataset:
    """Returns a measurement group (TID 1501) of these items, which rest on what `reference` refers to."""
    about = [
        text_item(codes.DCM.TrackingIdentifier, name, CONTEXT),
        uid_item(codes.DCM.TrackingUniqueIdentifier, generate_uid()),
        text_item(codes.DCM.AlgorithmName, model, MODIFIER),
        text_item(codes.DCM.AlgorithmVersion, VERSION, MODIFIER),
        image_item(codes.DCM.SourceOfMeasurement, reference),
    ]
    return container_item(codes.DCM.MeasurementGroup, [*about, *items], template="1501")


def _frame_items(source: Source, result: Result, reporter: Reporter) -> list[Dataset]:
    items = [text_item(codes.DCM.Finding, result.caption or f"Unsuitable: {result.reason}")]
    items += [text_item(codes.DCM.Comment, remark) for remark in reporter.phrases(result)]
    items += reporter.dicom().measurements(result)
    for region in result.regions:
        name = Code(region.kind.upper(), SCHEME, f"Outline of {region.kind}")
        for polygon in region.polygons:
            items.append(
                outline_item(name, polygon, image_item(_SOURCE, source.reference(result.frame), "SELECTED FROM"))
            )
    return items
