from dataclasses import replace

import cv2
import numpy as np
import pytest
from hosting import untimed
from hypothesis import given
from hypothesis import strategies as st
from lesioncap.engine import Frame, InputError, PixelBuffer
from lesioncap.sdk import draw_outlines
from pixel_formats import FORMATS, as_buffer

COLOURS = cv2.resize(np.random.default_rng(0).integers(20, 236, (2, 3, 3), np.uint8), (96, 64))


@pytest.mark.parametrize("colour_range", ["limited", "full"])
@pytest.mark.parametrize("matrix", ["bt601", "bt709", "bt2020"])
@pytest.mark.parametrize("pixel_format", ["uyvy", "yuy2", "nv12"])
def test_yuv_is_read_by_its_stated_matrix_and_range(pixel_format, matrix, colour_range):
    buffer = as_buffer(COLOURS, pixel_format, 7, matrix, colour_range)
    error = np.abs(buffer.rgb() - COLOURS.astype(int)).mean()
    wrong = replace(buffer, matrix="bt601" if matrix != "bt601" else "bt709")
    assert error < 1.2 and np.abs(wrong.rgb() - COLOURS.astype(int)).mean() > 2 * error


def test_the_other_formats_are_exact_and_rgb_is_not_copied():
    for pixel_format in ("rgb", "bgr", "bgra", "bgrx"):
        assert np.array_equal(as_buffer(COLOURS, pixel_format, 5).rgb(), COLOURS)
    assert np.array_equal(as_buffer(COLOURS, "grey", 5).rgb(), COLOURS[..., [1, 1, 1]])
    buffer = as_buffer(COLOURS, "rgb", 5)
    assert np.shares_memory(buffer.rgb(), np.frombuffer(buffer.data, np.uint8))


def test_a_chroma_plane_may_lie_elsewhere():
    whole = as_buffer(COLOURS, "nv12")
    chroma = np.pad(np.frombuffer(whole.data, np.uint8)[96 * 64 :].reshape(32, 96), ((0, 0), (0, 32)))
    apart = replace(whole, data=bytes(whole.data[: 96 * 64]), chroma=chroma, chroma_stride=128)
    assert np.array_equal(apart.rgb(), whole.rgb())


@given(st.sampled_from(FORMATS), st.integers(-2, 9), st.integers(-2, 9), st.integers(-3, 40), st.integers(0, 300))
def test_any_sizes_give_a_frame_or_an_input_error(pixel_format, width, height, stride, size):
    try:
        buffer = PixelBuffer(bytes(size), width, height, pixel_format, stride, "bt709", "full")
    except InputError as error:
        assert str(error).endswith(".")
    else:
        assert buffer.rgb().shape == (height, width, 3) and stride >= 0


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"matrix": None}, "needs its matrix"),
        ({"range": None}, "its range"),
        ({"stride": 100}, "stride is only 100"),
        ({"height": 66}, "there are 12,288"),
        ({"format": "v210"}, "one of rgb"),
        ({"format": "grey"}, "full range"),
        ({"data": COLOURS[:, ::2]}, "contiguous"),
    ],
)
def test_a_buffer_that_cannot_be_read_is_refused_with_the_cause(change, said):
    with pytest.raises(InputError, match=said):
        replace(as_buffer(COLOURS, "uyvy"), **change)


@pytest.mark.parametrize("pixel_format", [name for name in FORMATS if name != "grey"])
def test_each_format_is_captioned_as_its_rgb_twin(mini, frames, pixel_format):
    for frame in frames[:3]:
        ours, twin = mini.caption(Frame(as_buffer(frame, pixel_format, 3))), mini.caption(frame)
        assert ours.grade.label == twin.grade.label
        assert pixel_format in ("uyvy", "yuy2", "nv12") or untimed(ours.to_dict()) == untimed(twin.to_dict())


@pytest.mark.parametrize("pixel_format", FORMATS)
def test_outlines_are_drawn_into_the_buffer_and_nothing_else_changes(mini, frames, pixel_format):
    result, buffer = mini.caption(frames[0]), as_buffer(frames[0], pixel_format, 6)
    before = buffer.rgb().astype(int)
    draw_outlines(mini, buffer, result)
    changed = np.abs(buffer.rgb() - before).any(2)
    near = np.zeros(changed.shape, np.uint8)
    cv2.polylines(near, [np.array(p) for region in result.regions for p in region.polygons], True, 1, 9)
    assert changed.sum() > 100 and not (changed & ~near.view(bool)).any()
    assert np.frombuffer(buffer.data, np.uint8).reshape(-1, buffer.stride)[:, -6:].tolist()[-1] == [0xAB] * 6
    assert (buffer.rgb()[changed].astype(int) - before[changed])[:, 1].mean() > 20  # toward cyan and green
    with pytest.raises(InputError, match="read-only"):
        draw_outlines(mini, replace(buffer, data=bytes(buffer.data)), result)
    with pytest.raises(InputError, match="larger frame"):
        draw_outlines(mini, as_buffer(COLOURS, pixel_format), result)
