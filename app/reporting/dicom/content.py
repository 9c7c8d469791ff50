"""What a family adds to the DICOM objects."""

from collections.abc import Iterable, Iterator

from pydicom import Dataset
from pydicom.sr.coding import Code

from ....engine import Result
from .source import Source

SCHEME = "99LESIONCAP"  # private codes, for what the standard has none
IMAGING_PROCEDURE = Code("363679005", "SCT", "Imaging procedure")


class DicomContent:
    """On its own it adds nothing to a Structured Report's captions and outlines."""

    procedure = IMAGING_PROCEDURE

    def measurements(self, result: Result) -> list[Dataset]:
        """Returns the content items for one frame's measurement group."""
        return []

    def segmentations(self, source: Source, results: Iterable[Result], series_uid: str) -> Iterator[Dataset]:
        """Takes a source and its judged frames' results, and yields Segmentations in that series."""
        return iter(())
