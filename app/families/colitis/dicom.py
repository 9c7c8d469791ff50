"""A colonoscopy frame's grades and findings, as Structured Report content."""

from pydicom import Dataset
from pydicom.sr.codedict import codes
from pydicom.sr.coding import Code

from ....engine import Result
from ...reporting.dicom.content import SCHEME, DicomContent
from ...reporting.dicom.items import code_item, number_item

_PREDICTED = Code("MES", SCHEME, "Mayo endoscopic subscore, predicted")
_SUPPLIED = Code("MES-SUPPLIED", SCHEME, "Mayo endoscopic subscore, supplied")


class ColitisContent(DicomContent):
    procedure = Code("73761001", "SCT", "Colonoscopy")

    def measurements(self, result: Result) -> list[Dataset]:
        if not (grade := result.grade):
            return []
        items: list[Dataset] = [
            code_item(name, Code(f"MES-{label}", SCHEME, f"MES {label}"))
            for name, label in ((_PREDICTED, grade.label), (_SUPPLIED, grade.supplied))
            if label
        ]
        certainty = 100 * grade.probabilities[grade.label]
        items.append(number_item(codes.DCM.CertaintyOfFinding, certainty, codes.UCUM.Percent))
        for finding, level in (result.observed or {}).items():
            if level:
                items.append(code_item(_code(finding), _code(level)))
        return items


def _code(term: str) -> Code:
    return Code(term.upper().replace(" ", "-"), SCHEME, term.capitalize())
