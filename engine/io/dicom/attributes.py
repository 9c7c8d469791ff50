"""Reading a header's attributes. An optional one that is damaged counts as absent, and never costs the pixels."""

import hashlib
import math
from collections.abc import MutableSequence
from typing import Any

from pydicom import Dataset, Sequence

PATIENT = ("PatientID", "IssuerOfPatientID", "PatientName", "PatientBirthDate")


def attribute(item: Dataset, keyword: str) -> Any:
    """Returns an attribute's value, or None."""
    try:
        return item.get(keyword)
    except Exception:  # pydicom parses a value when it is first read, and raises many kinds
        return None


def numbers(item: Dataset, keyword: str) -> list[float]:
    """Returns an attribute's values, or none where it is absent, blank or mistyped."""
    value = attribute(item, keyword)
    try:
        found = [float(part) for part in (value if isinstance(value, MutableSequence) else [value])]
    except (TypeError, ValueError, OverflowError):
        return []
    return found if all(map(math.isfinite, found)) else []


def number(item: Dataset, keyword: str) -> float | None:
    return next(iter(numbers(item, keyword)), None)


def integer(item: Dataset, keyword: str) -> int:
    """Returns a required whole-number attribute. Raises `ValueError` where it is absent or mistyped."""
    value = attribute(item, keyword)
    if not isinstance(value, int):
        raise ValueError(f"{keyword} is not a whole number.")
    return value


def sequence(item: Dataset, keyword: str) -> Sequence:
    """Returns a sequence attribute's items, or none where it is absent or mistyped."""
    value = attribute(item, keyword)
    return value if isinstance(value, Sequence) else Sequence()


def functional_group(header: Dataset, keyword: str, frame: int) -> Dataset:
    """Returns an enhanced image's functional group of that name for one frame, or else the header itself."""
    for groups, index in (("PerFrameFunctionalGroupsSequence", frame), ("SharedFunctionalGroupsSequence", 0)):
        items = sequence(header, groups)
        if index < len(items) and (macros := sequence(items[index], keyword)):
            return macros[0]
    return header


def digest(header: Dataset, *keywords: str) -> str:
    """Returns a digest of those attributes, which names no one. It is empty if they all are."""
    values = [str(attribute(header, keyword) or "").strip(" ^") for keyword in keywords]
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:32] if any(values) else ""
