"""The colitis families' own options and result fields."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TypedDict


class DualOptions(TypedDict, total=False):
    findings: Mapping[str, object] | None  # for the prompt, such as {"bleeding": "yes"}


@dataclass(frozen=True, kw_only=True)
class ColitisFields:
    observed: dict[str, str | None] | None = None  # the level that the caption states of each finding that was taught
    conflicts: list[str] = field(default_factory=list)  # a sentence for each disagreement of grade and findings
    findings: dict[str, str] | None = None  # those that the caller supplied to a dual-branch model
