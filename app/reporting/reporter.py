"""What reports need from a model family."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from ...engine.io.pixels import Polygons
from ...engine.result import Region, Result
from .series import Series

if TYPE_CHECKING:
    from .dicom.content import DicomContent


class Contour(NamedTuple):
    """An outline that is drawn on a frame besides its regions."""

    name: str  # in the report's legend
    polygons: Polygons
    colour: tuple[int, int, int]


class Measurement(NamedTuple):
    """One of a frame's figures."""

    name: str  # within a phrase
    label: str  # on its own
    value: str  # with its unit


@dataclass(frozen=True)
class Demo:
    """What `lesioncap demo` does for a family."""

    prefix: str = ""  # of the names of the files that it writes
    findings: Sequence[Mapping[str, str] | None] = (None, None, None)  # supplied with each synthetic frame


@dataclass(frozen=True)
class Reporter:
    """A family's part in text, tables, overlays, summaries and DICOM objects.

    On its own it reports only captions and regions. A family overrides what it has more of.
    """

    demo: Demo = Demo()
    series_type: ClassVar[type[Series]] = Series
    subject: ClassVar[str] = "frames"  # what its models take
    glossary: ClassVar[str] = ""  # a sentence that spells out its abbreviations

    def grade_name(self, label: str) -> str:
        """Returns a grade's label as a reader should see it, with its scale."""
        return label

    def verdict(self, result: Result) -> str:
        """Returns a judged frame's result in a few words, for a list."""
        return self.grade_name(result.grade.label) if result.grade else "captioned"

    def measurements(self, result: Result) -> list[Measurement]:
        """Returns a frame's figures."""
        return []

    def phrases(self, result: Result) -> list[str]:
        """Returns its figures and its remarks, for where there is only text."""
        figures = ", ".join(f"{figure.name} {figure.value}" for figure in self.measurements(result))
        return [*filter(None, [figures]), *self.remarks(result)]

    def remarks(self, result: Result) -> list[str]:
        """Returns the phrases that go beside a caption wherever it is shown."""
        return ["the caption was cut short by the token limit"] if result.finish_reason == "length" else []

    def details(self, result: Result) -> list[str]:
        """Returns further phrases, which only the terminal shows."""
        return []

    def columns(self, labels: Sequence[str]) -> list[str]:
        """Returns the family's columns of `results.csv`, given the manifest's labels."""
        return []

    def cells(self, record: dict[str, Any]) -> dict[str, Any]:
        """Returns a record's values in those columns. One that is left out is the record's own field, or empty."""
        return {}

    def contours(self, result: Result) -> list[Contour]:
        """Returns the outlines to draw under a result's regions."""
        return []

    def outline(self, result: Result, region: Region) -> Polygons:
        """Returns the outline that is drawn for one of a result's regions."""
        return region.polygons

    def dicom(self) -> "DicomContent":
        """Returns the family's DICOM content. It is imported on demand, since pydicom loads slowly."""
        from .dicom.content import DicomContent

        return DicomContent()
