"""The server's page, and the route behind it."""

import base64
import csv
import io
import json
from contextlib import contextmanager
from zipfile import ZipFile

import numpy as np
import pydicom
import pytest
from browsing import TOKEN, running, serious_violations, watched
from clinical import shades, write_dicom, write_video
from hosting import braked, encoded, eventually, untimed
from lesioncap.app.batch.inputs import Input
from lesioncap.app.cli.main import main
from lesioncap.app.server.page.study import automatic_sampling
from lesioncap.engine import Captioner
from lesioncap.engine.io.records import Contents
from lesioncap.training.ivus.simulator import simulate
from playwright.sync_api import expect

DROP = """(files) => {
    const dataTransfer = new DataTransfer();
    for (const [name, data] of files) dataTransfer.items.add(new File([fromBase64(data)], name));
    document.dispatchEvent(new DragEvent("drop", { dataTransfer }));
}"""


@contextmanager
def opened(browser, captioner, token="", **limits):
    with (
        running(captioner, token, **{"frames": 200} | limits) as client,
        watched(browser, str(client.base_url)) as page,
    ):
        page.goto(str(client.base_url))
        yield page


def drop(page, files):
    """Returns the new entry."""
    before = page.locator(".entry").count()
    page.evaluate(DROP, [[name, base64.b64encode(data).decode()] for name, data in files.items()])
    expect(page.locator(".entry")).to_have_count(before + 1)
    return page.locator(".entry").first


def finished(entry):
    expect(entry.get_by_text("Remove", exact=True)).to_be_visible()
    return entry.locator(".status").inner_text()


@pytest.fixture(scope="module")
def stills(frames):
    """The first is the mildest."""
    return {f"<b>{at}.jpg": encoded(frames[index], "JPEG", quality=95) for at, index in enumerate((1, 4, 0))}


def test_dropped_stills_get_one_summary_and_earlier_results_stay(browser, engine, stills):
    with opened(browser, engine) as page:
        assert "colonoscopy frames" in page.inner_text("#drop")
        assert finished(drop(page, stills)).startswith("Highest grade: MES 3, in 1 of 3 frames")
        assert page.locator(".card image").count() == 3 and page.inner_text(".series h2") == "<b>0.jpg and 2 more"
        page.select_option("#every", "1s")
        assert finished(drop(page, {"notes.txt": b"x"})).startswith("notes.txt is not a readable JPEG")
        assert page.locator(".card image").first.is_visible()
        assert finished(drop(page, {"a.jpg": stills["<b>0.jpg"]})) == "Grade: MES 0-1."
        assert "MES 3" in page.locator(".entry").last.inner_text() and not page.locator("b").count()


def test_a_chosen_folder_is_one_study_and_its_results_can_be_kept(browser, engine, frames, tmp_path):
    for at in range(2):
        write_dicom(tmp_path / f"exam/IM{at}", frames[at : at + 1])
    (tmp_path / "exam/notes.txt").write_text("x")
    with opened(browser, engine) as page:
        page.set_input_files("#folder", tmp_path / "exam")
        assert finished(page.locator(".entry")).startswith("Highest grade: MES 3, in 1 of 2 frames")
        assert "exam/notes.txt" in page.inner_text(".list") and not serious_violations(page)
        saved = {}
        for words in ("Report", "Table", "Records", "DICOM objects"):
            with page.expect_download() as download:
                page.get_by_label(f"Download: {words}").click()
            saved[download.value.suggested_filename] = download.value.path().read_bytes()
        page.evaluate("window.print = () => window.printed = document.querySelectorAll('.printing').length; 0")
        page.get_by_text("Print", exact=True).click()
        assert page.evaluate("printed") == 1
        (tmp_path / "kept.html").write_bytes(saved["exam-report.html"])
        page.goto((tmp_path / "kept.html").as_uri())
        assert page.locator(".card image").count() == 2
    rows = csv.DictReader(io.StringIO(saved["exam-results.csv"].decode("utf-8-sig")))
    assert sorted((row["source"], row["grade"]) for row in rows) == [("exam/IM0", "3"), ("exam/IM1", "0-1")]
    assert len(saved["exam-results.jsonl"].splitlines()) == 2 and b"Secret" not in saved["exam-report.html"]
    report = pydicom.dcmread(io.BytesIO(ZipFile(io.BytesIO(saved["exam-dicom.zip"])).read("IM0.sr.dcm")))
    assert report.Modality == "SR" and report.PatientID == "SECRETID42"


def test_a_mask_and_a_scale_belong_to_one_file(browser, tiny_plaque):
    first, second = simulate(1, 1), simulate(2, 1)
    with Captioner.load(tiny_plaque.folder, "cpu", 1) as captioner, opened(browser, captioner) as page:
        assert "intravascular ultrasound" in page.inner_text("#drop")
        finished(entry := drop(page, {"a.png": encoded(first.frame)}))
        entry.get_by_label("mm per pixel").fill("about 2")
        entry.get_by_text("Caption this again").click()
        assert "is not a number of millimetres" in entry.inner_text()
        entry.get_by_label("mm per pixel").fill("0,02")
        mask = {"name": "m.png", "mimeType": "image/png", "buffer": encoded(first.mask * np.uint8(100))}
        entry.get_by_label("Mask", exact=True).set_input_files(mask)
        entry.get_by_text("Caption this again").click()
        expect(page.locator(".entry")).to_have_count(2)
        assert f"{np.sum(first.mask == 2) * 0.02**2:.2f} mm²" in finished(entry)
        assert "0.02 mm a pixel, as supplied" in entry.inner_text() and "the supplied mask" in entry.inner_text()
        finished(entry := drop(page, {"b.png": encoded(second.frame)}))
        assert "mm²" not in entry.inner_text() and "supplied" not in entry.inner_text()


def test_a_clip_shows_progress_and_results_as_they_come_and_can_be_cancelled(browser, engine, frames, tmp_path):
    clip = write_video(tmp_path / "clip.mp4", [frames[0]] * 190, codec="libx264", pixels="yuv420p", preset="ultrafast")
    with opened(browser, engine) as page:
        entry = drop(page, {"clip.mp4": clip.read_bytes()})
        expect(entry.locator(".so-far .card image")).to_be_visible()
        with braked(engine) as brake:
            assert brake.reached.wait(60)
            assert 0 < float(entry.locator(".tools progress").get_attribute("value")) < 190
            assert "MES 3" in entry.locator(".so-far .conclusion").inner_text()
            entry.get_by_text("Cancel", exact=True).click()
            assert finished(entry).startswith("Cancelled") and "Unfinished" in entry.inner_text()
        eventually(lambda: "lesioncap_requests_held 0" in page.evaluate("fetch('metrics').then((r) => r.text())"))


@pytest.mark.parametrize(
    ("frames", "seconds", "expected"),
    [
        (200, 8, None),
        (800, 32, "one frame every 0.2 s"),
        (45_000, 1800, "one frame every 1 s"),
        (900, None, "one frame in 3"),
    ],
)
def test_the_default_sampling_suits_the_length(frames, seconds, expected):
    assert automatic_sampling(Input("a", Contents("video", frames, seconds))).in_words == expected


def test_long_cut_and_damaged_clips_give_what_the_command_line_gives(engine, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    long = write_video(tmp_path / "long.mkv", shades(60))
    (tmp_path / "cut.mkv").write_bytes(long.read_bytes()[: long.stat().st_size * 2 // 3])
    streams = [encoded(shade, "JPEG") for shade in shades(3)]
    streams[1] = streams[1][:200]
    syntax = pydicom.uid.JPEGBaseline8Bit
    write_dicom(tmp_path / "damaged.dcm", shades(3), "YBR_FULL_422", syntax, streams, FrameTime=1000)
    with running(engine, frames=10) as client:
        for name, refused in (("long.mkv", 413), ("cut.mkv", 413), ("damaged.dcm", 422)):
            data = (tmp_path / name).read_bytes()
            assert client.post("/v1/caption?every=1s", content=data).status_code == refused
            lines = client.post("/v1/report?every=1s&stream=true", files={"file": (name, data)}).text.splitlines()
            records = json.loads(lines[-1])["files"]["results.jsonl"]["text"].splitlines()
            main(["caption", name, "--every", "1s", "--json", "--threads", "1"])
            expected = [untimed(json.loads(line)) for line in capsys.readouterr().out.splitlines()]
            assert [untimed(json.loads(line)) for line in records] == expected and len(expected) > 2
        too_many = client.post("/v1/report", content=long.read_bytes())
        assert too_many.status_code == 413 and "60 frames" in too_many.json()["error"]


def test_a_wrong_token_and_a_large_file_are_named(browser, engine, stills):
    with opened(browser, engine, TOKEN, bytes=1_000_000) as page:
        entry = drop(page, stills)
        assert finished(entry) == "Enter the server's token."
        for typed, said in (("wröng", "That token is not the server's."), (TOKEN, "Highest grade")):
            page.fill("#token", typed)
            page.press("#token", "Tab")
            expect(entry.locator(".status")).to_contain_text(said)
        said = finished(drop(page, {"big.mp4": bytes(1_500_000)}))
        assert said == "big.mp4 is 2 MB, and this server takes up to 1 MB at once."
