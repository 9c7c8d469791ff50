"""Results as DICOM objects in their source's study: a Structured Report, and any Segmentations."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

from pydicom import Dataset

from ....engine import InputError, Result
from ....engine.io.dicom.file import without_header_values
from ...batch.journal import numbered, short_stem
from ..reporter import Reporter
from ..series import Point
from ..study import Study
from .source import Identities, encoded, read_source
from .structured import structured_report


def derived_objects(study: Study, result: Callable[[Point], Result], reporter: Reporter) -> Iterator[tuple[str, bytes]]:
    """Yields a name and a file for each object of each DICOM input, and notes in the study what they lack.

    `result` finds a point's whole result. The objects of one source series form one new series of each kind.
    """
    identities = Identities()
    taken: Counter[str] = Counter()

    def named(stem: str, ending: str, made: Dataset) -> tuple[str, bytes]:
        """Two inputs may share a name, and a file system may ignore its case."""
        name = first = stem + ending
        while taken[name.lower()]:
            taken[first.lower()] += 1
            name = numbered(first, taken[first.lower()], ending)
        taken[name.lower()] = 1
        return name, encoded(made)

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
                    report = structured_report(source, series, result, reporter, report_uid, number)
                    yield named(stem, ".sr.dcm", report)
                    for part in reporter.dicom().segmentations(source, map(result, series.judged), masks_uid):
                        segmented += 1
                        part.InstanceNumber = segmented
                        yield named(stem, ".seg.dcm", part)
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
