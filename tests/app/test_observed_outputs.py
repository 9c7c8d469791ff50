"""What a caption states, and that it was cut short, reach every output."""

import csv
import json

from lesioncap.app.cli.main import main
from lesioncap.app.families.colitis.reporter import LUX
from PIL import Image


def test_the_table_and_the_summary_carry_the_findings(frames, tmp_path):
    for index, frame in enumerate(frames[:2]):  # severe, and healthy
        Image.fromarray(frame).save(tmp_path / f"{index}.png")
    assert main(["caption", str(tmp_path), "--device", "cpu", "--out", str(tmp_path / "out")]) == 0
    with (tmp_path / "out" / "results.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert [(row["observed_ulceration"], row["finish_reason"]) for row in rows] == [("ulcers", "end"), ("none", "end")]
    assert "no clinician checked" in rows[0]["caveat"]
    (summary,) = json.loads((tmp_path / "out" / "summary.json").read_text())["series"]
    assert summary["observed"]["ulceration"] == {"none": 1, "erosions": 0, "ulcers": 1}
    assert summary["conclusions"][1].startswith("Lesions: ulcers in 1 of 2 frames")


def test_the_structured_report_codes_each_finding(mini, frames):
    items = LUX.dicom().measurements(mini.caption(frames[0]))
    coded = {
        item.ConceptNameCodeSequence[0].CodeMeaning: item.ConceptCodeSequence[0].CodeMeaning
        for item in items
        if item.ValueType == "CODE"
    }
    assert (coded["Ulceration"], coded["Vascular pattern"]) == ("Ulcers", "Obliterated")


def test_a_caption_that_was_cut_short_is_remarked_on(mini, frames):
    assert LUX.remarks(mini.caption(frames[0], max_tokens=8)) == ["the caption was cut short by the token limit"]
    assert LUX.remarks(mini.caption(frames[0])) == []
