"""How a colitis model's grades and findings are reported."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ....engine import Result
from ....engine.families.colitis.text.observed import LEVELS
from ...reporting.reporter import Demo, Reporter
from ...reporting.text import as_phrase
from .summary import GradeSeries

if TYPE_CHECKING:
    from ...reporting.dicom.content import DicomContent

_OBSERVED = {f"observed_{name.replace(' ', '_')}": name for name in LEVELS}


class ColitisReporter(Reporter):
    series_type = GradeSeries
    subject = "colonoscopy frames"
    glossary = "MES is the Mayo endoscopic subscore: 0 is normal, 1 mild, 2 moderate and 3 severe."

    def grade_name(self, label: str) -> str:
        return f"MES {label}"

    def remarks(self, result: Result) -> list[str]:
        found = [*super().remarks(result), *map(as_phrase, result.conflicts)]
        if result.grade and result.grade.supplied:
            found.append(f"predicted MES {result.grade.label}, supplied MES {result.grade.supplied}")
        if result.findings:
            found.append(f"supplied findings: {_pairs(result.findings)}")
        return found

    def details(self, result: Result) -> list[str]:
        if not result.grade:
            return []
        return ["grades: " + ", ".join(f"{label} {share:.0%}" for label, share in result.grade.probabilities.items())]

    def columns(self, labels: Sequence[str]) -> list[str]:
        return ["grade", "supplied_grade", *(f"p_{label}" for label in labels), "findings", *_OBSERVED, "conflicts"]

    def cells(self, record: dict[str, Any]) -> dict[str, Any]:
        grade = record["grade"] or {}
        return {
            "grade": grade.get("label"),
            "supplied_grade": grade.get("supplied"),
            **{f"p_{label}": share for label, share in grade.get("probabilities", {}).items()},
            "findings": _pairs(record["findings"] or {}),
            **{column: (record.get("observed") or {}).get(name) for column, name in _OBSERVED.items()},
            "conflicts": " ".join(record.get("conflicts", ())),
        }

    def dicom(self) -> "DicomContent":
        from .dicom import ColitisContent

        return ColitisContent()


def _pairs(values: Mapping[str, str]) -> str:
    return ", ".join(f"{name}={value}" for name, value in values.items())


LUX = ColitisReporter()
DUAL = ColitisReporter(
    Demo("dual-", ({}, {"erythema": "moderate", "bleeding": "no"}, {"ulceration": "yes", "bleeding": "yes"}))
)
