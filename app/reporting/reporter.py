"""What reports need from a model family."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from ...engine.io.pixels import Polygons
from ...engine.result import Result
from .series import Series

if TYPE_CHECKING:
    from .dicom.content import DicomContent


class Contour(NamedTuple):
    """An outline that is drawn on a frame besides its regions."""

    name: str  # in the report's legend, and its CSS class
    polygons: Polygons
    colour: tuple[int, int, int]  # in an overlay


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

    def grade_name(self, label: str) -> str:
        """Returns a grade's label as a reader should see it, with its scale."""
        return label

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

    def dicom(self) -> "DicomContent":
        """Returns the family's DICOM content. It is imported on demand, since pydicom loads slowly."""
        from .dicom.content import DicomContent

        return DicomContent()
