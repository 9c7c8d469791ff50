import csv
import json

import pytest
from clinical import graded, record, shades, write_dicom
from lesioncap.app.families.registry import REPORTERS
from lesioncap.app.reporting.reporter import Reporter
from lesioncap.engine import ModelError
from lesioncap.engine.families.registry import PIPELINES
from lesioncap.engine.runtime.pipeline import Pipeline
from pydicom import dcmread


class CountingReporter(Reporter):
    def remarks(self, result):
        return [f"{len(result.tokens)} words"]

    def columns(self, labels):
        return ["words"]

    def cells(self, record):
        return {"words": len(record["tokens"])}


def test_a_new_family_gets_every_report_from_its_own_reporter(tmp_path, monkeypatch):
    with pytest.raises(ModelError, match="`counting`"):
        REPORTERS["counting"]
    monkeypatch.setitem(REPORTERS, "counting", CountingReporter())
    monkeypatch.setitem(PIPELINES, "counting", Pipeline)
    source = write_dicom(tmp_path / "IM1", shades(3), FrameTime=500)
    record(source, [graded(at, "2" if at else None, at / 2) for at in range(3)], tmp_path, "counting")
    with (tmp_path / "results.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert [row["words"] for row in rows] == ["0", "3", "3"] and "grade" not in rows[0]
    (summary,) = json.loads((tmp_path / "summary.json").read_text())["series"]
    assert (
        summary["conclusions"] == ["Frames captioned: 2; 2 of 3 frames were judged (1 unsuitable)."]
        and summary["grades"] is None
    )
    assert "3 words" in (tmp_path / "report.html").read_text(encoding="utf-8")
    (report,) = (tmp_path / "dicom").iterdir()
    values = {element.value for element in dcmread(report).iterall() if element.VR in ("UT", "LO")}
    assert {"3 words", "Imaging procedure"} <= values and "Colonoscopy" not in values
