"""A source file as a derived object refers to it, and the header that all such objects share."""

import copy
import io
from collections import defaultdict
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, tzinfo
from importlib.metadata import version
from typing import Any

from pydicom import Dataset, uid
from pydicom.dataset import FileMetaDataset
from pydicom.valuerep import CUSTOMIZABLE_CHARSET_VR

from ....engine import InputError
from ....engine.io.dicom import DicomFile
from ....engine.io.dicom.attributes import attribute, digest
from ....engine.io.dicom.file import STUDY
from ...batch.inputs import Input
from .carried import carried_over
from .items import dataset

VERSION = version("lesioncap")


class Identities(defaultdict[Hashable, str]):
    """New UIDs, for studies and series whose own were removed."""

    def __init__(self) -> None:
        super().__init__(uid.generate_uid)


@dataclass(frozen=True)
class Source:
    study: Dataset  # the patient's and the study's attributes
    lost: list[str]  # the keywords of those that could not be carried over
    sop_class: str
    instance: str
    series: str
    shape: tuple[int, int]  # rows and columns
    frames: int
    lossy: bool  # it has been through lossy compression

    def reference(self, frame: int | None = None) -> Dataset:
        """Returns an item that refers to the file, or to one of its frames. DICOM counts those from 1."""
        item = dataset(ReferencedSOPClassUID=self.sop_class, ReferencedSOPInstanceUID=self.instance)
        if frame is not None and self.frames > 1:
            item.ReferencedFrameNumber = frame + 1
        return item

    def derived(self, sop_class: str, model: str, **attributes: Any) -> Dataset:
        """Returns a new object in the source's study, made by that model, with these further attributes."""
        made, now = copy.deepcopy(self.study), datetime.now(_zone(self.study))
        made.file_meta = FileMetaDataset(dataset(TransferSyntaxUID=uid.ExplicitVRLittleEndian))
        made.SOPClassUID, made.SOPInstanceUID = sop_class, uid.generate_uid()
        made.InstanceCreationDate = made.ContentDate = f"{now:%Y%m%d}"
        made.InstanceCreationTime = made.ContentTime = f"{now:%H%M%S}"
        made.Manufacturer, made.ManufacturerModelName, made.SoftwareVersions = "lesioncap", model[:64], VERSION
        made.update(dataset(**attributes))
        return made


def _zone(study: Dataset) -> tzinfo | None:
    """Returns the zone that all of an object's times are in, where its source states one."""
    with suppress(ValueError):
        return datetime.strptime(study.get("TimezoneOffsetFromUTC") or "", "%z").tzinfo
    return None


def read_source(source: Input, identities: Identities) -> Source:
    """Reads a DICOM input's header again. Raises `InputError` unless it is still the file that was captioned."""
    changed = InputError("it changed while the run went on")
    try:
        with source.open() as file:
            dicom = DicomFile(file)
    except OSError:
        raise changed from None
    if source.changed() or dicom.contents() != source.contents:
        raise changed
    header = dicom.header
    instance = attribute(header, "SOPInstanceUID") or attribute(header.file_meta, "MediaStorageSOPInstanceUID")
    if not (dicom.sop_class and instance):
        raise InputError("it has no SOP class or instance UID to refer to")
    study, lost = carried_over(header)
    # Files share a new UID only within a folder, and only where their headers show them to be one patient's.
    owner = source.path.parent, source.contents.patient or attribute(header, "SeriesInstanceUID") or source.path
    study.StudyInstanceUID = attribute(header, "StudyInstanceUID") or identities[owner, digest(header, *STUDY)]
    series = attribute(header, "SeriesInstanceUID") or identities[study.StudyInstanceUID, owner, "series"]
    lossy = attribute(header, "LossyImageCompression") == "01"
    return Source(study, lost, dicom.sop_class, instance, series, (header.Rows, header.Columns), dicom.count, lossy)


def encoded(made: Dataset) -> bytes:
    """Returns a derived object's file. UTF-8 is declared only where a name needs it, since older archives refuse it."""
    if not all(str(element.value).isascii() for element in made.iterall() if element.VR in CUSTOMIZABLE_CHARSET_VR):
        made.SpecificCharacterSet = "ISO_IR 192"
    made.save_as(file := io.BytesIO(), enforce_file_format=True)
    return file.getvalue()
