import io

import numpy as np
import pytest
from clinical import shades, write_dicom, write_video
from hypothesis import given
from hypothesis import strategies as st
from lesioncap.engine import InputError
from lesioncap.engine.frames import Frame, open_frames, read_contents, revisit_frames, salvage_frames
from lesioncap.engine.io.video import file as video
from lesioncap.engine.io.video.file import Video
from lesioncap.engine.sampling import Cursor, Every
from PIL import Image

H264 = {"codec": "libx264", "pixels": "yuv420p", "crf": "8", "x264-params": "bframes=3:b-adapt=0:keyint=20:scenecut=0"}


def test_a_frame_gives_one_result_as_png_dicom_and_lossless_video(mini, frames, tmp_path):
    Image.fromarray(frames[0]).save(tmp_path / "a.png")
    files = [tmp_path / "a.png", write_dicom(tmp_path / "b", frames[:1]), write_video(tmp_path / "c.mkv", frames[:1])]
    results = [mini.caption(source) for file in files for source in (file, file.read_bytes())]
    assert results[0].status == "ok"
    assert all(
        (r.grade, r.regions, r.tokens) == (results[0].grade, results[0].regions, results[0].tokens) for r in results
    )


@pytest.mark.parametrize("name", ["v.mp4", "v.mkv", "v.ts"])
def test_b_frames_come_in_order_with_their_true_times(name, tmp_path):
    frames, times = shades(12), [0, 0.04, 0.08, 0.3, 0.34, 1.0, 1.04, 1.1, 2.5, 2.54, 2.6, 2.7]
    found = list(open_frames(write_video(tmp_path / name, frames, times, **H264)))
    assert [frame.time_s for frame in found] == pytest.approx(times, abs=1e-3)
    assert np.abs(np.int32([frame.pixels for frame in found]) - frames).max() <= 3
    assert [frame.index for frame in open_frames(tmp_path / name, every=Every(seconds=1))] == [0, 5, 8]


@pytest.mark.parametrize("matrix", [None, "ITU709"])
def test_colours_follow_the_videos_own_matrix(matrix, tmp_path):
    red = np.full((32, 32, 3), (200, 40, 60), np.uint8)  # the wrong matrix moves it by 15
    path = write_video(tmp_path / "v.mp4", [red], matrix=matrix, **H264)
    assert np.abs(next(open_frames(path)).pixels - red.astype(int)).max() <= 3


def test_a_turned_video_is_upright(tmp_path):
    stored = np.random.default_rng(0).integers(0, 256, (16, 32, 3), np.uint8)
    path = write_video(tmp_path / "v.mov", [stored], codec="png", pixels="rgb24", rotation=90)
    assert np.array_equal(next(open_frames(path)).pixels, np.rot90(stored))


@pytest.mark.parametrize("name", ["v.mp4", "v.mkv", "v.ts", "v.avi"])
def test_frames_are_found_again(name, tmp_path):
    path = write_video(tmp_path / name, shades(300), **H264)
    wanted = [frame for frame in open_frames(path) if frame.index in (0, 1, 79, 160, 161, 299)]
    assert [frame.time_s for frame in wanted] == pytest.approx([0, 0.1, 7.9, 16, 16.1, 29.9])
    assert read_contents(path).frames == pytest.approx(300, abs=3)
    again = revisit_frames(path, {frame.index: frame.time_s for frame in wanted})
    assert all(a.index == b.index and np.array_equal(a.pixels, b.pixels) for a, b in zip(wanted, again, strict=True))


@pytest.mark.parametrize("name", ["v.mp4", "v.mkv", "v.avi"])
def test_a_cut_video_gives_its_frames_and_then_an_error(name, tmp_path, capfd):
    noise = list(np.random.default_rng(0).integers(0, 256, (40, 32, 32, 3), np.uint8))
    data = write_video(tmp_path / name, noise, **H264).read_bytes()
    found = list(salvage_frames(data[: 2 * len(data) // 3]))
    assert 10 < sum(isinstance(frame, Frame) for frame in found) < 35 and "cut short" in found[-1].reason
    assert [frame.index for frame in found] == list(range(len(found))) and capfd.readouterr().err == ""


def test_a_playlist_is_not_followed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_video(tmp_path / "other.ts", shades(5), **H264)
    for text in (b"ffconcat version 1.0\nfile other.ts\n", b"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nother.ts\n"):
        with pytest.raises(InputError, match="not a readable"):
            next(open_frames(text))
        with pytest.raises(InputError, match="known format"):  # as it would arrive inside a DICOM file
            next(video.video_frames(io.BytesIO(text), Cursor()))


def test_a_video_over_the_pixel_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setitem(video.LIMIT, "max_pixels", "1000")
    monkeypatch.setattr("lesioncap.engine.io.records.MAX_PIXELS", 1000)
    with pytest.raises(InputError, match="pixels"):
        next(open_frames(write_video(tmp_path / "v.mp4", shades(2, 64), **H264)))


@given(
    st.lists(st.floats(0, 2), max_size=40),
    st.builds(Every, st.integers(1, 5)) | st.builds(Every, seconds=st.floats(0.1, 3)),
    st.integers(1, 40),
)
def test_ranges_join_up_to_the_whole_sample(steps, every, cut):
    timed = [(time_s, None) for time_s in np.cumsum([0, *steps]).tolist()]
    whole = list(Cursor(every).pick(timed))
    assert [*Cursor(every, stop=cut).pick(timed), *Cursor(every, start=cut).pick(timed)] == whole
    assert whole[0][0] == 0 and (every.seconds or [at for at, *_ in whole] == list(range(0, len(timed), every.frames)))


def test_a_later_range_reports_a_lost_file_but_not_earlier_damage(tmp_path):
    assert [fault.index for fault in salvage_frames(tmp_path / "gone.mkv", start=7)] == [7]
    assert not list(salvage_frames(write_dicom(tmp_path / "d", shades(3), NumberOfFrames=9), start=7))


def test_seconds_need_times(tmp_path):
    with pytest.raises(InputError, match="sample it by frames"):
        list(open_frames(write_dicom(tmp_path / "d", shades(3)), every=Every(seconds=1)))


@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [
        ("a.mp4", "libx264", {"g": "10", "bf": "3"}),
        ("a.mkv", "libx264", {"x264-params": "keyint=10:open-gop=1:bframes=3:scenecut=0"}),
        ("a.mp4", "libx264", {"x264-params": "keyint=10:intra-refresh=1"}),
        ("a.mp4", "libx265", {"x265-params": "keyint=10:log-level=none:pools=none"}),
        ("a.webm", "libvpx-vp9", {"g": "10", "cpu-used": "8"}),
    ],
)
def test_sampling_seeks_and_gives_the_frames_that_decoding_all_would(tmp_path, monkeypatch, name, codec, options):
    rng = np.random.default_rng(0)
    scene, times = rng.integers(0, 256, (64, 200, 3), np.uint8), np.cumsum(rng.choice([0.04, 0.1], 120))
    path = write_video(
        tmp_path / name, [scene[:, at : at + 64].copy() for at in range(120)], times, codec, "yuv420p", **options
    )
    every_frame, decoded, decode = list(open_frames(path)), [], Video._decoded
    monkeypatch.setattr(Video, "_decoded", lambda video: (decoded.append(1) or frame for frame in decode(video)))
    for every, start in ((Every(3), 0), (Every(seconds=0.9), 31), (Every(), 99), (Every(41), 0)):
        decoded.clear()
        sampled = list(open_frames(path, every=every, start=start))
        expected = [frame for _, _, frame in Cursor(every, start).pick((f.time_s, f) for f in every_frame)]
        assert [(f.index, f.time_s) for f in sampled] == [(f.index, f.time_s) for f in expected]
        assert all(np.array_equal(ours.pixels, theirs.pixels) for ours, theirs in zip(sampled, expected, strict=True))
    assert len(decoded) < 35 or "intra-refresh" in str(options)
