import json
import os

import numpy as np
import pytest
from lesioncap.app.cli.main import main
from lesioncap.app.reporting.overlay import Backdrop, draw_overlay
from lesioncap.app.reporting.reporter import Reporter
from lesioncap.engine import Frame, Result, Token
from lesioncap.engine.frames import READABLE
from PIL import Image


@pytest.fixture
def study(tmp_path, frames):
    folder = tmp_path / "étude 1"
    for name, frame in {"a/vue.JPG": frames[0], "b/vue.webp": frames[1], "c/blank.bmp": frames[0] * 0}.items():
        (folder / name).parent.mkdir(parents=True)
        Image.fromarray(frame).save(folder / name, quality=95)
    (folder / "a" / "cut.jpg").write_bytes((folder / "a/vue.JPG").read_bytes()[:3000])
    (folder / "notes.txt").write_text("not a frame")
    return folder


def test_json_is_a_line_a_frame_and_a_bad_file_stops_nothing(study, capsys):
    assert main(["caption", str(study), str(study / "gone.png"), "--json"]) == 1
    out, err = capsys.readouterr()
    records = [json.loads(line) for line in out.splitlines()]
    assert [record["status"] for record in records] == ["error", "ok", "ok", "unsuitable", "error"]
    assert records[0]["reason"] == f"{study / 'a/cut.jpg'} cannot be read: it is truncated or damaged."
    assert records[1]["source"] == str(study / "a/vue.JPG")
    assert "not a medical device" in err


def test_overlays_never_replace_a_file_or_become_inputs(study, capsys):
    out = study / "résultats"
    for beams in "12":
        main(["caption", str(study), "--out", str(out), "--beams", beams])
    names = {path.name.removesuffix(".overlay.png") for path in out.glob("*.png")}
    assert names == {"vue", "vue-2", "vue-3", "vue-4", "blank", "blank-2"}
    picture = np.array(Image.open(out / "vue.overlay.png"))
    assert (picture[:512] == (0, 229, 255)).all(2).any()  # an outline
    assert picture[512:].any()  # the caption
    assert "MES 3: severe" in capsys.readouterr().out


def test_each_page_of_a_file_gets_its_result_and_overlay(tmp_path, frames, capsys):
    Image.fromarray(frames[0]).save(tmp_path / "p.tif", save_all=True, append_images=[Image.fromarray(frames[1])])
    assert main(["caption", str(tmp_path / "p.tif"), "--json", "--out", str(tmp_path)]) == 0
    records = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [(r["frame"], r["grade"]["label"]) for r in records] == [(0, "3"), (1, "0-1")]
    assert records[1]["overlay"].endswith("p-frame1.overlay.png")


def test_a_files_name_stays_text(tmp_path, frames, capsys):
    Image.fromarray(frames[0]).save(tmp_path / os.fsdecode(b"\x1b[2J\xff.png"))
    (tmp_path / os.fsdecode(b"\xfe.png")).touch()
    for flags in ([], ["--json"], ["--out", str(tmp_path / "out")]):
        assert main(["caption", str(tmp_path), *flags]) == 1
        out = capsys.readouterr().out
        assert "\x1b" not in out and "MES 3" in out


def test_errors_are_a_sentence_and_an_exit_code(tmp_path, capsys):
    assert main(["caption", str(tmp_path)]) == 1
    assert capsys.readouterr() == ("", f"lesioncap: {tmp_path} holds no {READABLE}.\n")


def test_verify_info_and_evaluate(data, capsys):
    assert main(["verify"]) == main(["info", "--model", "lux-mini"]) == 0
    out = capsys.readouterr().out
    assert "passes its 2 golden cases" in out and "gate: fitted" in out and "HyperKvasir" in out
    assert main(["evaluate", "lux-mini", "--data", str(data), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (
        report["split"],
        report["frames"],
    ) == ("test", 12)
    assert report["metrics"]["quadratic_kappa"]["value"] > 0.8


def test_an_overlay_draws_signs_and_accents_and_not_boxes(frames):
    def drawn(text):
        result = Result(None, 0, "ok", caption=text, tokens=[Token(text, None)])
        return draw_overlay(Backdrop.of(Frame(frames[0])), result, Reporter()).tobytes()

    assert len({drawn(text) for text in "≥≤±²µüλя\U0010ffff"}) == 9
