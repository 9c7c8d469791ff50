"""`live` in a process of its own: streams, its page and its study files."""

import json
import re
import signal
import socket
import subprocess
from pathlib import Path

import httpx
import pytest
from browsing import H264, TOKEN, live, rtsp_server, serious_violations, watched
from clinical import write_dicom, write_video
from hosting import eventually
from lesioncap.app.cli.main import main
from playwright.sync_api import expect


@pytest.fixture(scope="module")
def severe(frames, tmp_path_factory):
    return write_video(tmp_path_factory.mktemp("live") / "severe.mp4", [frames[0]] * 600, **H264)


def records_in(folder):
    return [json.loads(line) for line in (folder / "results.jsonl").read_text().splitlines()]


def test_an_rtsp_source_is_shown_lost_found_kept_and_reported_after_ctrl_c(browser, severe, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    address = f"rtsp://nurse:s3cret@127.0.0.1:{port}/scope"
    source = rtsp_server(severe, port)
    source.__enter__()
    with live(address, "--view", "--out", tmp_path) as (process, url), watched(browser, url) as page:
        try:
            page.goto(url)
            expect(page.locator("#verdict .badge")).to_have_text("MES 3")
            expect(page.locator("#so-far .plot")).to_be_visible()
            assert page.locator("#drawing .outline").count() and "Ulceration" in page.inner_text("#said")
            assert re.match(r"Delay: \d+ ms", page.inner_text("#delay")) and not serious_violations(page)
            assert page.evaluate("$('video').width") == 256
        finally:
            source.__exit__(None, None, None)
        expect(page.locator("#alarm")).to_contain_text("The source is lost")
        assert "MES 3" not in page.inner_text("#verdict") and not page.locator("#drawing .outline").count()
        with rtsp_server(severe, port):
            expect(page.locator("#verdict .badge")).to_have_text("MES 3")
            page.keyboard.press("k")
            expect(page.locator("#kept button")).to_have_count(1)
            process.send_signal(signal.SIGINT)
            expect(page.locator("#alarm")).to_contain_text("The run has ended")
            said = process.communicate()[1].decode()
        page.goto((tmp_path / "report.html").as_uri())
        assert "MES 3" in page.inner_text(".conclusion") and "Kept by the operator" in page.inner_text("main")
        assert page.locator(".card").count() == page.locator(".card image").count() > 2
    records = records_in(tmp_path)
    (kept,) = (record for record in records if record.get("kept"))
    assert Path(kept["overlay"]).exists() and "error" in {record["status"] for record in records}
    times = [record["time_s"] for record in records if record["status"] == "ok"]
    assert times == sorted(set(times)) and (tmp_path / "results.csv").exists() and (tmp_path / "summary.json").exists()
    assert "s3cret" not in said and not any(
        b"s3cret" in path.read_bytes() for path in tmp_path.glob("*.*") if path.is_file()
    )


def test_an_unsuitable_view_says_why_and_a_frozen_process_leaves_no_grade(browser, frames, tmp_path):
    video = write_video(tmp_path / "v.mp4", ([frames[0]] * 15 + [frames[0] // 12] * 15) * 20, **H264)
    with live(video, "--view", token=TOKEN) as (process, url), watched(browser, url) as page:
        for headers, status in (({}, 401), ({"Origin": "http://other.example"}, 403), ({"Host": "other.example"}, 403)):
            assert httpx.get(f"{url}/news", headers=headers, trust_env=False).status_code == status
        page.goto(url)
        expect(page.locator("#alarm")).to_have_text("Enter the server's token.")
        page.fill("#token", TOKEN)
        page.wait_for_function("() => /^Unsuitable view.*dark/s.test($('verdict').innerText)")
        page.wait_for_function("() => $('verdict').innerText.startsWith('MES 3')")
        process.send_signal(signal.SIGSTOP)
        expect(page.locator("#verdict")).to_have_text("No result")
        assert page.is_visible("#alarm") and not page.inner_text("#said")


def test_a_kept_frame_is_saved_by_the_browser_and_one_that_never_reads_delays_nothing(browser, severe):
    with live(severe, "--view", "--json", stdout=subprocess.PIPE) as (process, url), watched(browser, url) as page:
        with socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2]))) as deaf:
            deaf.sendall(b"GET /news HTTP/1.1\r\nhost: localhost\r\n\r\n" * 500)
            assert len([json.loads(process.stdout.readline()) for _ in range(10)]) == 10
            page.goto(url)
            expect(page.locator("#verdict .badge")).to_have_text("MES 3")
        with page.expect_download() as download:
            page.get_by_text("Keep this frame").click()
        assert download.value.path().read_bytes().startswith(b"\x89PNG")


def test_standard_input_is_read_and_ctrl_c_ends_a_silent_one(frames, tmp_path):
    stream = write_video(tmp_path / "v.ts", [frames[0]] * 30, kind="mpegts", **H264).read_bytes()
    with live("-", "--out", tmp_path / "out", stdin=subprocess.PIPE) as (process, _):
        process.stdin.write(stream)
        process.stdin.flush()
        eventually(
            lambda: (tmp_path / "out/results.jsonl").exists() and (tmp_path / "out/results.jsonl").stat().st_size
        )
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 0
    assert {(record["source"], record["grade"]["label"]) for record in records_in(tmp_path / "out")} == {
        ("standard input", "3")
    }
    assert "data:image/jpeg" in (tmp_path / "out/report.html").read_text("utf-8")
    with live("-", stdin=subprocess.PIPE) as (process, _):
        said = process.communicate(b"#EXTM3U\n#EXTINF:1,\nfile:///dev/zero\n")[1].decode()
        assert process.returncode == 1 and "Standard input cannot be read" in said


def test_a_cine_played_live_gets_its_dicom_report(frames, tmp_path):
    cine = write_dicom(tmp_path / "cine.dcm", frames[:3], FrameTime=200)
    assert main(["live", str(cine), "--out", str(tmp_path / "out"), "--threads", "1"]) == 0
    assert (tmp_path / "out/dicom/cine.sr.dcm").exists()
    assert "newest frame" in json.loads((tmp_path / "out/summary.json").read_text())["headline"]
