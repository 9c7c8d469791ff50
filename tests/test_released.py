"""What releases 0.1.0 (format 1) and 0.2.0 (format 2) wrote must open whole in every later release."""

import csv
import json
import shutil
from pathlib import Path

import onnx
import pytest
from lesioncap.app.batch import run
from lesioncap.app.cli.main import main
from lesioncap.engine import Captioner
from lesioncap.training.colitis.phantom import draw_phantom


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    shutil.unpack_archive(Path(__file__).parent / "released" / "format-1.zip", folder)
    return folder


def check(bundle, answers, tolerance):
    captioner = Captioner.load(bundle, "cpu")
    assert captioner.verify() == 2
    frames = [draw_phantom(200 + index, mes).frame for index, mes in enumerate((0, 2, 3))]
    for result, (caption, probabilities) in zip(captioner.caption_many(frames), answers, strict=True):
        assert result.caption == caption
        assert result.grade.probabilities == pytest.approx(probabilities, abs=tolerance)
    assert captioner.caption(frames[0], beams=3).caption.startswith("MES 0-1:")


@pytest.mark.parametrize(("name", "tolerance"), [("fp32", 1e-3), ("int8", 0.05)])
def test_a_format_1_bundle_gives_its_old_answers(released, name, tolerance):
    check(released / name, json.loads((released / "answers.json").read_text())[name], tolerance)
    assert main(["info", str(released / name)]) == 0


@pytest.mark.parametrize("source", ["checkpoint.safetensors", "fp32"])
def test_format_1_weights_export_again(released, tmp_path, source):
    assert main(["export", str(released / source), "--out", str(tmp_path / "new")]) == 0
    check(tmp_path / "new", json.loads((released / "answers.json").read_text())["fp32"], 1e-3)


FAMILIES = ["lux", "dual", "plaquecap"]
CAPTION = ["caption", "colonoscopy", "--model", "lux/fp32", "--device", "cpu", "--overlays", "0", "--json", "--out"]


@pytest.fixture
def format_2(tmp_path, monkeypatch):
    """The working folder: each family's checkpoint, bundles and answers, their frames, and two result folders."""
    shutil.unpack_archive(Path(__file__).parent / "released" / "format-2.zip", tmp_path)
    monkeypatch.chdir(tmp_path)


def check_format_2(bundle, family, precision):
    """Only fp32 is held to its exact tokens and boxes, since int8 kernels differ between processors."""
    tolerance = {"fp32": 1e-3, "int8": 0.05}[precision]
    with Captioner.load(bundle, "cpu", threads=1) as captioner:
        assert captioner.verify() == 2
        for answer in json.loads(Path(family, "answers.json").read_text())[precision]:
            old, new = answer["record"], captioner.caption(answer["file"], **answer["options"]).to_dict()
            assert (new["status"], new["findings"], new["field"]) == ("ok", old["findings"], old["field"])
            if new.get("doubt"):
                # `verify` has shown that the segmenter's output is the old one. So small a segmenter leaves the lumen
                # unclear, and that contour is now smoothed and made to hold the catheter.
                assert new["vessel"]["vessel_area_px"] == pytest.approx(old["vessel"]["vessel_area_px"], rel=0.04)
                assert len(new["regions"]) == len(old["regions"])
                continue
            if family == "plaquecap":
                sizes = {name: size for name, size in old["vessel"].items() if size is not None}
                assert {name: new["vessel"][name] for name in sizes} == pytest.approx(sizes, rel=max(tolerance, 0.01))
                assert len(new["regions"]) == len(old["regions"])
            else:
                assert new["grade"]["probabilities"] == pytest.approx(old["grade"]["probabilities"], abs=tolerance)
            if precision == "fp32":
                assert (new["caption"], new["token_ids"]) == (old["caption"], old["token_ids"])
                assert [region["box"] for region in new["regions"]] == [region["box"] for region in old["regions"]]


@pytest.mark.parametrize("precision", ["fp32", "int8"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_format_2_bundle_gives_its_old_answers(format_2, family, precision):
    check_format_2(Path(family, precision), family, precision)
    assert main(["info", f"{family}/{precision}"]) == 0


@pytest.mark.parametrize("family", FAMILIES)
def test_a_format_2_checkpoint_exports_again_with_its_old_value_names(format_2, family):
    """Stored int8 ranges go by the names of the graphs' values."""
    assert main(["export", f"{family}/checkpoint.safetensors", "--out", "new"]) == 0
    check_format_2(Path("new"), family, "fp32")
    ours, theirs = (json.loads(Path(folder, "phrases.json").read_bytes()) for folder in ("new", f"{family}/fp32"))
    assert len(set(map(tuple, ours)) & set(map(tuple, theirs))) > 0.6 * len(theirs)  # drafts change no token
    graphs = [onnx.load(path, load_external_data=False).graph for path in Path("new").glob("*.onnx")]
    names = {name for graph in graphs for node in graph.node for name in node.output}
    ranges = json.loads(Path(family, "int8/calibration.json").read_text())["ranges"]
    assert ranges.keys() <= names and (ranges or family == "plaquecap")


@pytest.mark.parametrize("family", FAMILIES)
def test_a_format_2_float_bundle_runs_in_pytorch(format_2, family):
    assert main(["verify", f"{family}/fp32", "--backend", "pytorch", "--device", "cpu"]) == 0


@pytest.mark.parametrize(("folder", "recorded"), [("finished", 3), ("interrupted", 2)])
def test_a_released_result_folder_is_replayed_or_continued(format_2, folder, recorded, monkeypatch, capsys):
    # A run's key covers its inputs' absolute paths and times, which no archive can keep.
    key = json.loads(Path(folder, ".lesioncap/1.json").read_text())["key"]
    monkeypatch.setattr(run, "_key", lambda *_: key)
    before = Path(folder, "results.jsonl").read_text().splitlines()
    assert main([*CAPTION, folder]) == 0
    lines = Path(folder, "results.jsonl").read_text().splitlines()
    assert lines[:recorded] == before and capsys.readouterr().out.splitlines() == lines
    captions = [answer["record"]["caption"] for answer in json.loads(Path("lux/answers.json").read_text())["fp32"][:3]]
    with Path(folder, "results.csv").open(encoding="utf-8-sig") as file:
        assert [json.loads(line)["caption"] for line in lines] == captions
        assert [row["caption"] for row in csv.DictReader(file)] == captions
    (summary,) = json.loads(Path(folder, "summary.json").read_text())["series"]
    assert summary["conclusions"] == ["Highest grade: MES 3, in 1 of 3 frames."]


def test_another_run_leaves_a_released_result_folder_as_it_was(format_2):
    before = {path: path.read_bytes() for path in Path("finished").glob("[!.]*")}
    assert main([*CAPTION, "finished"]) == 0
    assert all(path.read_bytes() == data for path, data in before.items()) and Path("finished/report-2.html").exists()
