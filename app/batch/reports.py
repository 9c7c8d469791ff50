"""What a run writes once its last frame is recorded: the DICOM objects, the summary and the report."""

import json
from collections.abc import Iterator
from contextlib import suppress

from ...engine import InputError, Result
from ...engine.files import atomic
from ...engine.frames import Frame, revisit_frames
from ...engine.io.records import ColourMatrix
from ..reporting.html import report_data, report_html
from ..reporting.html.data import Pictures
from ..reporting.reporter import Reporter
from ..reporting.series import Point, Series
from ..reporting.study import Study
from ..reporting.text import tell
from .journal import Journal


def write_reports(journal: Journal, study: Study, reporter: Reporter, pictures: Pictures) -> None:
    def result(point: Point) -> Result:
        return journal.result(point.ref)

    if study.has_dicom:
        from ..reporting.dicom import derived_objects  # pydicom is slow to load

        with atomic(journal.path("dicom")) as folder:
            folder.mkdir()
            for name, content in derived_objects(study, result, reporter):
                (folder / name).write_bytes(content)
    for note in study.notes:
        tell(note)
    data = report_data(study, result, pictures, reporter)
    texts = {"summary.json": json.dumps(study.summary(data["model"]), indent=1), "report.html": report_html(data)}
    for name, text in texts.items():
        with atomic(journal.path(name)) as path:
            path.write_text(text, encoding="utf-8")


def read_again(matrix: ColourMatrix | None, series: Series, points: list[Point]) -> Iterator[tuple[Point, Frame]]:
    """Reads the frames of those points again, since results keep no pixels. A file that has changed gives none."""
    for number in {point.number for point in points}:
        wanted, source = {point.frame: point for point in points if point.number == number}, series.sources[number]
        times = {index: point.time_s for index, point in wanted.items()}
        with suppress(InputError):
            for frame in revisit_frames(source.source, times, matrix) if source.stamp or source.data else ():
                if not source.changed():
                    yield wanted[frame.index], frame
