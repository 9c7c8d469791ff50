import csv
from dataclasses import replace

import highdicom
import numpy as np
import pytest
from clinical import IDENTITY, dataset, graded, record, shades, tool, vessel, write_dicom
from lesioncap.app.families.ivus import segmentation
from pydicom import dcmread, uid

STRIPPED = dict.fromkeys(IDENTITY)
SLOPPY = {"StudyDate": "1997.04.24", "StudyTime": "14:04:38", "PatientSex": "U", "PatientBirthDate": "00000000"}
pytestmark = pytest.mark.filterwarnings("ignore:Invalid value", "ignore:The value length")


def assert_valid(path):
    assert "Error" not in tool("dciodvfy", path).stderr
    loaded = tool("dsrdump" if ".sr." in path.name else "dcmdump", path)
    assert not [line for line in loaded.stderr.splitlines() if "VR checker" not in line]  # which lacks UTF-8
    return loaded.stdout


@pytest.mark.parametrize("header", [{}, STRIPPED, SLOPPY], ids=["whole", "stripped", "sloppy"])
@pytest.mark.parametrize("count", [1, 4])
def test_ivus_objects_are_valid_unverified_and_tied_to_their_study(header, count, tmp_path):
    source = write_dicom(tmp_path / "IM1", shades(count), FrameTime=500, **header)
    record(source, [vessel(at, 8 - at, at / 2, str(source)) for at in range(count)], tmp_path)
    paths = [tmp_path / "dicom/IM1.sr.dcm", tmp_path / "dicom/IM1.seg.dcm"]
    (report, masks), original = map(dcmread, paths), dcmread(source)
    assert report.StudyInstanceUID == masks.StudyInstanceUID == original.get("StudyInstanceUID", masks.StudyInstanceUID)
    assert report.PatientName == masks.PatientName == original.get("PatientName", "")
    assert report.VerificationFlag == masks.ContentLabel == "UNVERIFIED"
    assert report.ManufacturerModelName == masks.SegmentSequence[0].SegmentAlgorithmName == "test-model"
    for made in (report, masks):
        assert {e.value for e in made.iterall() if e.keyword == "ReferencedSOPInstanceUID"} == {original.SOPInstanceUID}
    text, _ = map(assert_valid, paths)
    assert '"Vessel Lumen Cross-Sectional Area")="2.89" (mm2' in text


def test_segments_lie_on_their_own_frames_across_parts(tmp_path, monkeypatch):
    monkeypatch.setattr(segmentation, "MAX_FRAMES", 2)
    motor = {
        "FrameTime": 500,
        "IVUSPullbackRate": 2,
        "SOPClassUID": uid.MultiFrameTrueColorSecondaryCaptureImageStorage,
    }
    source, halves = write_dicom(tmp_path / "IM1", shades(9), **motor), {0: 8, 4: 3, 8: 6}
    results = [vessel(at, halves[at], at / 2) if at in halves else graded(at, None, at / 2) for at in range(0, 9, 2)]
    study = record(source, results, tmp_path)
    areas = {}
    for path in sorted(tmp_path.glob("dicom/*.seg.dcm")):
        made = highdicom.seg.segread(path)
        for mask, groups in zip(made.pixel_array, made.PerFrameFunctionalGroupsSequence, strict=True):
            segment = made.SegmentSequence[groups.SegmentIdentificationSequence[0].ReferencedSegmentNumber - 1]
            reference = groups.DerivationImageSequence[0].SourceImageSequence[0]
            assert reference.ReferencedSOPClassUID == motor["SOPClassUID"]
            areas[reference.ReferencedFrameNumber - 1, segment.SegmentLabel] = np.count_nonzero(mask)
    lumens = {at: (2 * half + 1) ** 2 for at, half in halves.items()}
    assert areas == {
        (at, name): area
        for at, px in lumens.items()
        for name, area in (("Wall", 625 - px), ("Lumen", px), ("Plaque", 75))
    }
    assert "0.49 mm² at 4.0 mm, frame 4" in study.series[0].conclusions()[0]
    with (tmp_path / "results.csv").open(encoding="utf-8-sig") as file:
        assert [(row["position_mm"], row["lumen_area_mm2"]) for row in csv.DictReader(file)][1:3] == [
            *[("2.0", ""), ("4.0", "0.49")]
        ]


def test_a_model_with_no_lumen_and_no_scale_gives_plaques_alone(tmp_path):
    source = write_dicom(tmp_path / "IM1", shades(2))
    record(source, [replace(vessel(1, 5, mm=None), wall=None, lumen=None, vessel=None)], tmp_path)
    assert [item.SegmentLabel for item in dcmread(tmp_path / "dicom/IM1.seg.dcm").SegmentSequence] == ["Plaque"]
    assert all(map(assert_valid, (tmp_path / "dicom").iterdir()))


def test_a_colonoscopy_report_gives_both_grades_and_no_segmentation(tmp_path):
    source = write_dicom(tmp_path / "IM1", shades(4), FrameTime=1000, **STRIPPED)
    record(source, [graded(at, "2" if at else None, at, supplied="3") for at in range(4)], tmp_path, "dual")
    (path,) = (tmp_path / "dicom").iterdir()
    assert "Worst sustained grade: MES 2, from 0:01.0 to 0:03.0; 3 of 4" in tool("dsrdump", "+Pl", path).stdout
    text = assert_valid(path)
    assert 'predicted")=(MES-2,' in text and 'supplied")=(MES-3,' in text and "Unsuitable" in text


def test_the_sources_attributes_are_carried_over_or_their_loss_is_told(tmp_path, capsys):
    other = dataset(PatientID="Äußere", TypeOfPatientID="TEXT")
    kept = {"OtherPatientIDsSequence": [other], "PatientAge": "077Y", "TimezoneOffsetFromUTC": "+0900"}
    wrong = {"AccessionNumber": "SECRET-2026-000001", "PatientSex": "U"}
    source = write_dicom(
        tmp_path / "IM1", shades(1), SpecificCharacterSet="ISO_IR 100", PatientName="É", **kept, **wrong
    )
    record(source, [vessel(0, 5)], tmp_path / "out")
    for path in sorted(tmp_path.glob("out/dicom/*")):
        made = dcmread(path)
        assert {keyword: made.get(keyword) for keyword in kept} == kept and made.PatientName == "É"
        assert_valid(path)
    told = capsys.readouterr().err
    for text in (told, (tmp_path / "out/summary.json").read_text(), (tmp_path / "out/report.html").read_text("utf-8")):
        assert "have no AccessionNumber" in text and "have no PatientSex" in text and "SECRET" not in text


def test_a_second_library_reads_the_report_as_its_template(tmp_path):
    source = write_dicom(tmp_path / "IM1", shades(2), FrameTime=40)
    record(source, [vessel(1, 5, 0.04)], tmp_path)
    _, frame = highdicom.sr.srread(tmp_path / "dicom/IM1.sr.dcm").content.get_image_measurement_groups()
    assert [measured.value for measured in frame.get_measurements()] == [1.21, 6.25, 80.64]
    assert frame.source_images[0].referenced_frame_numbers == [2]
