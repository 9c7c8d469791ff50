import json
import time

import numpy as np
import pytest
from clinical import graded, shades, write_video
from lesioncap.app.cli import caption, live
from lesioncap.app.cli.main import main


@pytest.fixture
def slow_model(mini, monkeypatch):
    """It takes 60 ms, and its caption is the frame's shade."""

    def caption_slowly(frames, **_):
        (frame,) = frames
        time.sleep(0.06)
        result = graded(frame.index, "2", frame.time_s, frame.source)
        return [type(result)(**vars(result) | {"caption": str(frame.pixels[0, 0].tolist())})]

    monkeypatch.setattr(caption, "load", lambda _: mini)
    monkeypatch.setattr(mini, "caption_many", caption_slowly)


def test_a_fast_source_gives_its_newest_frame_and_counts_the_rest(slow_model, tmp_path, capsys):
    frames = shades(60)
    video = write_video(tmp_path / "v.mkv", frames, np.arange(60) / 100)
    started = time.monotonic()
    assert main(["live", str(video), "--json"]) == 0
    assert time.monotonic() - started > 0.59
    out, err = capsys.readouterr()
    records = [json.loads(line) for line in out.splitlines()]
    indices = [record["frame"] for record in records]
    assert indices == sorted(set(indices)) and indices[-1] == 59 and len(records) < 30
    assert all(record["caption"] == str(frames[record["frame"]][0, 0].tolist()) for record in records)
    assert records[-1]["dropped"] == 60 - len(records) and records[-1]["steady_grade"] == "2"
    assert min(record["latency_ms"] for record in records) >= 60
    assert f"{len(records)} of 60 frames captioned, {60 - len(records)} dropped; latency p50" in err


def test_a_camera_is_read_as_rgb_until_it_fails(slow_model, monkeypatch, capsys):
    class Camera:
        pictures, released = [np.full((8, 8, 3), (1, 2, 3), np.uint8)] * 3, False

        def __init__(self, number):
            self.isOpened = lambda: number == 0

        def read(self):
            return (True, self.pictures.pop()) if self.pictures else (False, None)

        def release(self):
            Camera.released = True

    monkeypatch.setattr(live.cv2, "VideoCapture", Camera)
    assert main(["live", "0"]) == main(["live", "/dev/video1"]) == 1
    out, err = capsys.readouterr()
    assert "[3, 2, 1]" in out and "steady grade: MES 2" in out and Camera.released
    assert "Camera 0 stopped giving frames." in err and "Camera /dev/video1 cannot be opened" in err


def test_percentiles_are_by_nearest_rank():
    latencies = live.Latencies()
    for milliseconds in range(200, 0, -1):
        latencies.add(milliseconds)
    assert str(latencies) == "latency p50 100 ms, p95 190 ms, p99 198 ms"
