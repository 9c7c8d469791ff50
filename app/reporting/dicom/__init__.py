"""Results as DICOM objects in their source's study: a Structured Report, and any Segmentations."""

from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from ....engine import InputError, Result
from ....engine.io.dicom.file import without_header_values
from ...batch.journal import FreeNames, short_stem
from ..reporter import Reporter
from ..series import Point
from ..study import Study
from .source import Identities, read_source, save
from .structured import structured_report


def write_derived(study: Study, result: Callable[[Point], Result], reporter: Reporter, folder: Path) -> None:
    """Writes each DICOM input's objects to `folder`, and notes in the study what they lack.

    `result` finds a point's whole result. The objects of one source series form one new series of each kind.
    """
    free, identities = FreeNames(folder), Identities()
    lost: defaultdict[str, list[Path]] = defaultdict(list)
    for whole in study.series:
        new_series, segmented = Identities(), 0
        for number, series in enumerate(whole.by_input(), 1):
            (given,) = series.sources.values()
            if given.contents.kind != "dicom" or all(point.status == "error" for point in series.points):
                continue
            stem = short_stem(given.path)
            try:
                with without_header_values():
                    source = read_source(given, identities)
                    report_uid, masks_uid = (new_series[str(source.series), kind] for kind in ("SR", "SEG"))
                    save(structured_report(source, series, result, reporter, report_uid, number), free(stem, ".sr.dcm"))
                    for part in reporter.dicom().segmentations(source, map(result, series.judged), masks_uid):
                        segmented += 1
                        part.InstanceNumber = segmented
                        save(part, free(stem, ".seg.dcm"))
            except InputError as error:
                study.notes.append(f"{given.path} gets no DICOM report: {error}.")
                study.lacks_an_output = True
                continue
            for keyword in source.lost:
                lost[keyword].append(given.path)
    for keyword, (first, *others) in lost.items():
        files = f"{first} and {len(others):,} more" if others else first
        study.notes.append(
            f"The DICOM objects of {files} have no {keyword}, since the standard forbids the source's value."
        )
