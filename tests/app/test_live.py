import json
import time

import numpy as np
import pytest
from clinical import graded, shades, write_video
from lesioncap.app.cli import caption
from lesioncap.app.cli.main import main
from lesioncap.app.families.colitis.summary import GradeSeries
from lesioncap.app.live import sources
from lesioncap.app.live.latency import Latencies
from lesioncap.app.live.timeline import Timeline
from lesioncap.engine import Frame


@pytest.fixture
def slow_model(mini, monkeypatch):
    """It takes 60 ms, and its caption is the frame's shade."""
    caption_many = mini.caption_many

    def caption_slowly(frames, **_):
        (frame,) = frames
        if not isinstance(frame, Frame):
            return caption_many(iter([frame]))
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

    monkeypatch.setattr(sources.cv2, "VideoCapture", Camera)
    assert main(["live", "0"]) == main(["live", "/dev/video1"]) == 1
    out, err = capsys.readouterr()
    assert "[3, 2, 1]" in out and "steady grade: MES 2" in out and Camera.released
    assert "Camera 0 stopped giving frames." in err and "Camera /dev/video1 cannot be opened" in err


def test_percentiles_are_by_nearest_rank():
    latencies = Latencies()
    for milliseconds in range(200, 0, -1):
        latencies.add(milliseconds)
    assert str(latencies) == "latency p50 100 ms, p95 190 ms, p99 198 ms"


def test_a_timeline_stays_bounded_and_keeps_a_short_severe_stretch():
    timeline = Timeline(GradeSeries)
    for at in range(3 * 3600):
        timeline.add(graded(at, "3" if 3000 <= at < 3006 or at % 300 == 1 else "0-1", at / 3))
    columns = timeline.plot()["columns"]
    assert 100 < len(columns) <= 300 and columns[-1]["x"] > 3500
    assert [round(column["x"], -2) for column in columns if column["smoothed"] == 2] == [1000]


@pytest.mark.parametrize(
    "typed", ["rtsp://nurse:s3cr@t/x@scope:554/a?key=s3cr", "RTSP://scope:554/s3cr", "rtsps://nurse:s3cr@scope:554"]
)
def test_an_address_is_named_without_its_secrets(typed):
    assert sources.LiveSource(typed).name == "rtsp://scope:554"
