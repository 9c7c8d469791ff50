"""The attributes of a patient and a study that a derived object takes over from its source."""

import re

from pydicom import DataElement, Dataset, config
from pydicom.datadict import dictionary_VM, dictionary_VR
from pydicom.multival import MultiValue
from pydicom.valuerep import DA, STR_VR, TM, validate_value

from .items import dataset

# Required even when empty, and often removed outright by anonymisers.
_REQUIRED = (
    *("PatientName", "PatientID", "PatientBirthDate", "PatientSex"),
    *("ReferringPhysicianName", "StudyDate", "StudyTime", "StudyID", "AccessionNumber"),
)
_OPTIONAL = (
    *("IssuerOfPatientID", "IssuerOfPatientIDQualifiersSequence", "TypeOfPatientID", "OtherPatientIDsSequence"),
    *("OtherPatientNames", "PatientBirthTime", "PatientAge", "PatientSize", "PatientWeight", "QualityControlSubject"),
    *("PatientIdentityRemoved", "DeidentificationMethod", "DeidentificationMethodCodeSequence"),
    *("IssuerOfAccessionNumberSequence", "StudyDescription", "ProcedureCodeSequence", "ReferencedStudySequence"),
    *("AdmissionID", "IssuerOfAdmissionIDSequence", "PhysiciansOfRecord", "NameOfPhysiciansReadingStudy"),
    *("ClinicalTrialSponsorName", "ClinicalTrialProtocolID", "ClinicalTrialProtocolName", "ClinicalTrialSiteID"),
    *("ClinicalTrialSiteName", "ClinicalTrialSubjectID", "ClinicalTrialSubjectReadingID", "ClinicalTrialTimePointID"),
    "TimezoneOffsetFromUTC",
)
_LINKS = ("PatientName", "PatientID", "IssuerOfPatientID")  # without them an archive would file it under no one


def carried_over(header: Dataset) -> tuple[Dataset, list[str]]:
    """Returns those attributes, and the keywords of any that are left out as the standard forbids their values."""
    carried, lost = dataset(**dict.fromkeys(_REQUIRED)), []
    for keyword in (keyword for keyword in (*_REQUIRED, *_OPTIONAL) if keyword in header):
        try:
            element = _modernised(header[keyword])
            if keyword not in _LINKS:
                _validate(element)
            carried.add(element)
        except Exception:  # pydicom raises many kinds for a damaged value
            lost.append(keyword)
    return carried, lost


def _modernised(element: DataElement) -> DataElement:
    """Returns a copy whose text is decoded. Older devices write 1997.04.24 and 14:04:38."""
    value = element.value
    if element.VR == "SQ":
        value = [Dataset({part.tag: _modernised(part) for part in item if not part.is_private}) for item in value]
    elif element.VR in ("DA", "TM") and value:
        value = re.sub(r"[.\-/]" if element.VR == "DA" else ":", "", str(value))
    elif element.VR == "PN":
        value = [str(name) for name in value] if isinstance(value, MultiValue) else str(value or "")
    return DataElement(element.tag, element.VR, value)


def _validate(element: DataElement) -> None:
    """Raises `ValueError` for a value that the standard does not allow."""
    if dictionary_VR(element.tag) != element.VR or (element.VM > 1 and dictionary_VM(element.tag) == "1"):
        raise ValueError("It has the wrong type.")
    if element.VR == "SQ":
        for item in element.value:
            for part in item:
                _validate(part)
    elif element.VR in STR_VR and not element.is_empty:
        for value in map(str, element.value if element.VM > 1 else [element.value]):
            validate_value(element.VR, value, config.RAISE)
            if parse := {"DA": DA, "TM": TM}.get(element.VR):
                parse(value)  # raises for a date or a time that does not exist
    if element.keyword == "PatientSex" and element.value not in ("", None, "M", "F", "O"):
        raise ValueError("It is none of the defined terms.")
