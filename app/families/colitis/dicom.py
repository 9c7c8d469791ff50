"""A colonoscopy frame's grades and findings, as Structured Report content."""

from highdicom import sr
from pydicom.sr.codedict import codes
from pydicom.sr.coding import Code

from ....engine import Result
from ...reporting.dicom.content import SCHEME, DicomContent, number_item

_PREDICTED = Code("MES", SCHEME, "Mayo endoscopic subscore, predicted")
_SUPPLIED = Code("MES-SUPPLIED", SCHEME, "Mayo endoscopic subscore, supplied")


class ColitisContent(DicomContent):
    procedure = Code("73761001", "SCT", "Colonoscopy")

    def measurements(self, result: Result) -> list[sr.ContentItem]:
        if not (grade := result.grade):
            return []
        items: list[sr.ContentItem] = [
            sr.CodeContentItem(name, Code(f"MES-{label}", SCHEME, f"MES {label}"), "CONTAINS")
            for name, label in ((_PREDICTED, grade.label), (_SUPPLIED, grade.supplied))
            if label
        ]
        certainty = 100 * grade.probabilities[grade.label]
        items.append(number_item(codes.DCM.CertaintyOfFinding, certainty, codes.UCUM.Percent))
        for finding, level in (result.observed or {}).items():
            if level:
                items.append(sr.CodeContentItem(_code(finding), _code(level), "CONTAINS"))
        return items


def _code(term: str) -> Code:
    return Code(term.upper().replace(" ", "-"), SCHEME, term.capitalize())
