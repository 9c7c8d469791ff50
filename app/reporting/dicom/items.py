"""The content items of a Structured Report (PS3.3 C.17.3)."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from pydicom import Dataset
from pydicom.sr.coding import Code
from pydicom.valuerep import DSfloat

from ..text import printable

CONTAINS, MODIFIER, CONTEXT = "CONTAINS", "HAS CONCEPT MOD", "HAS OBS CONTEXT"


def dataset(**attributes: Any) -> Dataset:
    """Returns a data set with these attributes, by keyword."""
    made = Dataset()
    for keyword, value in attributes.items():
        setattr(made, keyword, value)
    return made


def coded(code: Code) -> list[Dataset]:
    """Returns a code sequence of one item."""
    value = {"CodeValue" if len(code.value) <= 16 else "LongCodeValue": code.value}
    return [dataset(**value, CodingSchemeDesignator=code.scheme_designator, CodeMeaning=code.meaning)]


def _item(kind: str, name: Code, relationship: str, **value: Any) -> Dataset:
    return dataset(RelationshipType=relationship, ValueType=kind, ConceptNameCodeSequence=coded(name), **value)


def container_item(name: Code, items: Sequence[Dataset], template: str | None = None) -> Dataset:
    """`template` is the number of the one that it follows, in PS3.16."""
    item = _item("CONTAINER", name, CONTAINS, ContinuityOfContent="CONTINUOUS", ContentSequence=list(items))
    if template:
        item.ContentTemplateSequence = [dataset(MappingResource="DCMR", TemplateIdentifier=template)]
    return item


def text_item(name: Code, value: str, relationship: str = CONTAINS) -> Dataset:
    return _item("TEXT", name, relationship, TextValue=printable(value).replace("²", "2"))


def code_item(name: Code, value: Code, relationship: str = CONTAINS) -> Dataset:
    return _item("CODE", name, relationship, ConceptCodeSequence=coded(value))


def uid_item(name: Code, value: str) -> Dataset:
    return _item("UIDREF", name, CONTEXT, UID=value)


def number_item(name: Code, value: float, unit: Code) -> Dataset:
    number = DSfloat(float(round(value, 3)), auto_format=True)
    measured = dataset(NumericValue=number, MeasurementUnitsCodeSequence=coded(unit))
    return _item("NUM", name, CONTAINS, MeasuredValueSequence=[measured])


def image_item(name: Code, reference: Dataset, relationship: str = CONTAINS) -> Dataset:
    return _item("IMAGE", name, relationship, ReferencedSOPSequence=[reference])


def outline_item(name: Code, polygon: list[list[int]], image: Dataset) -> Dataset:
    """Returns a closed polyline on the frame that `image`, an item, refers to."""
    points = np.array([*polygon, polygon[0]], float) + 0.5  # DICOM's origin is a pixel's corner
    return _item(
        "SCOORD", name, CONTAINS, GraphicType="POLYLINE", GraphicData=points.ravel().tolist(), ContentSequence=[image]
    )
