import io
import logging
import subprocess
import sys
import tracemalloc
import warnings

import imagecodecs
import numpy as np
import pytest
from clinical import IDENTITY, dataset, jpeg, shades, tool, write_dicom, write_video
from hypothesis import given
from hypothesis import strategies as st
from lesioncap.engine import InputError
from lesioncap.engine.frames import Frame, Scale, open_frames, read_contents, read_frame, read_frames, salvage_frames
from PIL import Image
from pydicom import dcmread, uid
from pydicom.pixels import convert_color_space

COLOUR = np.random.default_rng(0).integers(0, 256, (3, 36, 40, 3), np.uint8)
GREY = COLOUR[..., 0]
RAMP = np.arange(256, dtype=np.uint8) * np.ones((16, 1), np.uint8)  # DCMTK stretches grey that does not span its range
SMOOTH = np.array(Image.fromarray(COLOUR[0, :2, :2]).resize((64, 48), Image.Resampling.BILINEAR))


def pixels(source):
    return np.array(list(read_frames(source))).astype(int)


@pytest.mark.parametrize(
    "syntax",
    [*uid.UncompressedTransferSyntaxes, uid.RLELossless, uid.JPEGLSLossless, uid.JPEG2000Lossless],
    ids=lambda syntax: syntax.keyword,
)
def test_lossless_encodings_keep_every_pixel(syntax, tmp_path):
    path = write_dicom(tmp_path / "IM1", COLOUR, syntax=syntax)
    assert np.array_equal(pixels(path), COLOUR) and np.array_equal(pixels(path.read_bytes()), COLOUR)


@pytest.mark.parametrize("option", ["+e1", "+el", "+eb", "+ee"])
@pytest.mark.parametrize("kind", ["RGB", "MONOCHROME1"])
def test_dcmtks_jpeg_forms_equal_their_source(option, kind, tmp_path):
    deep = kind != "RGB" and option != "+eb"
    frames = [SMOOTH] * 2 if kind == "RGB" else [RAMP * np.uint16(16) if deep else RAMP] * 2
    plain = write_dicom(tmp_path / "plain", frames, kind, BitsStored=12 if deep else 8)
    tool("dcmcjpeg", option, "+fs", "1", plain, tmp_path / "coded")
    assert np.abs(pixels(tmp_path / "coded") - pixels(plain)).mean() <= (0 if option in ("+e1", "+el") else 2.5)


@pytest.mark.parametrize("syntax", [uid.ExplicitVRLittleEndian, uid.RLELossless, uid.JPEGLSLossless])
def test_ybr_is_converted_once(syntax, tmp_path):
    path = write_dicom(tmp_path / "ybr", convert_color_space(COLOUR, "RGB", "YBR_FULL"), "YBR_FULL", syntax)
    assert np.abs(pixels(path) - COLOUR).max() <= 1


@pytest.mark.parametrize(
    ("kind", "stored"), [("YBR_FULL_422", [76, 76, 85, 255]), ("YBR_PARTIAL_422", [81, 81, 90, 240])]
)
def test_subsampled_ybr_red_is_red(kind, stored, tmp_path):
    path = write_dicom(tmp_path / "red", np.zeros((2, 4, 4, 3), np.uint8), kind, PixelData=bytes(stored * 16))
    assert pixels(path).shape == (2, 4, 4, 3) and np.abs(pixels(path) - [255, 0, 0]).max() <= 1


@pytest.mark.parametrize("stated", ["YBR_FULL_422", "RGB"])
@pytest.mark.parametrize("keep_rgb", [False, True])
def test_a_jpegs_own_markers_outrank_the_header(stated, keep_rgb, tmp_path):
    streams = [jpeg(SMOOTH, keep_rgb=keep_rgb)]
    assert (
        np.abs(pixels(write_dicom(tmp_path / "j", [SMOOTH], stated, uid.JPEGBaseline8Bit, streams)) - SMOOTH).mean() < 2
    )


def test_palette_planes_and_monochrome1_equal_their_twins(tmp_path):
    palette = COLOUR.reshape(-1, 3)[:256]
    for bits, table in ((16, palette.astype("<u2") << 8), (16, palette.astype("<u2")), (8, palette)):
        attributes = {}
        for channel, name in enumerate(("Red", "Green", "Blue")):
            attributes[f"{name}PaletteColorLookupTableDescriptor"] = [256, 0, bits]
            attributes[f"{name}PaletteColorLookupTableData"] = table[:, channel].tobytes()
        assert np.array_equal(pixels(write_dicom(tmp_path / "p", GREY, "PALETTE COLOR", **attributes)), palette[GREY])
    planes = COLOUR.transpose(0, 3, 1, 2).tobytes()
    assert np.array_equal(pixels(write_dicom(tmp_path / "c", COLOUR, PlanarConfiguration=1, PixelData=planes)), COLOUR)
    for twin in (
        write_dicom(tmp_path / "1", 255 - GREY, "MONOCHROME1"),
        write_dicom(tmp_path / "2", GREY, "MONOCHROME2"),
        write_dicom(tmp_path / "3", GREY * np.uint16(257), "MONOCHROME2"),
    ):
        assert np.array_equal(pixels(twin)[..., 1], GREY)


def test_deep_grey_follows_its_rescale_and_window(tmp_path):
    attributes = {"RescaleSlope": 2, "RescaleIntercept": -100, "WindowCenter": [0.5, 9], "WindowWidth": [511, 9]}
    path = write_dicom(tmp_path / "w", np.int16([[[-500, -77, 100, 900]]]), "MONOCHROME2", **attributes)
    assert read_frame(path)[0, :, 0].tolist() == [0, 0, 178, 255]  # 100 rescales to 100, and (100 / 510 + 0.5) * 255


def test_a_file_with_no_preamble_is_read(tmp_path):
    bare = dcmread(write_dicom(tmp_path / "a", COLOUR, syntax=uid.ImplicitVRLittleEndian))
    bare.preamble = None
    del bare.file_meta
    bare.save_as(tmp_path / "b", implicit_vr=True)
    assert np.array_equal(pixels(tmp_path / "b"), COLOUR)


@pytest.mark.parametrize("syntax", [uid.ExplicitVRLittleEndian, uid.JPEGBaseline8Bit])
@pytest.mark.parametrize("stated", [1, 2, 5])
def test_a_wrong_frame_count_is_an_error_after_the_frames_that_are_there(syntax, stated, tmp_path):
    streams = [jpeg(frame) for frame in COLOUR] if syntax.is_compressed else None
    *frames, fault = salvage_frames(write_dicom(tmp_path / "n", COLOUR, "RGB", syntax, streams, NumberOfFrames=stated))
    assert [frame.index for frame in frames] == [0, 1, 2]
    assert fault.index == 3 and f"header gives {stated} as its frame count, but it holds 3" in fault.reason


def test_a_pullback_of_over_a_gigabyte_is_read_frame_by_frame(tmp_path):
    path = write_dicom(tmp_path / "big", np.zeros((2, 512, 512), np.uint8), "MONOCHROME2", NumberOfFrames=5000)
    with path.open("r+b") as file:  # a sparse file
        file.seek(-2 * 512**2 - 4, io.SEEK_END)
        file.write((5000 * 512**2).to_bytes(4, "little"))
        file.truncate(file.tell() + 5000 * 512**2)
    tracemalloc.start()
    indices = [frame.index for frame in open_frames(path, start=4900)]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert indices == list(range(4900, 5000)) and peak < 10e6


def test_a_damaged_or_oversized_frame_costs_only_itself(tmp_path):
    whole = jpeg(COLOUR[0])
    streams = [whole, whole[:900], jpeg(SMOOTH), whole]
    path = write_dicom(tmp_path / "d", [COLOUR[0]] * 4, "YBR_FULL_422", uid.JPEGBaseline8Bit, streams)
    assert [isinstance(frame, Frame) for frame in salvage_frames(path)] == [True, False, False, True]
    with pytest.raises(InputError, match=r"Frame 1 of .* is damaged"):
        pixels(path)


@pytest.mark.parametrize(
    ("attributes", "message"),
    [({"Rows": 60000, "Columns": 60000}, "64,000,000 pixels"), ({"NumberOfFrames": 2**31 - 1}, "1,000,000 frames")],
)
def test_limits_refuse_from_the_header(attributes, message, tmp_path):
    with pytest.raises(InputError, match=message):
        next(open_frames(write_dicom(tmp_path / "l", COLOUR, **attributes)))


def region(box, delta, units=3, spatial=1, content=1):
    edges = dict(zip([f"RegionLocation{edge}" for edge in ("MinX0", "MinY0", "MaxX1", "MaxY1")], box, strict=True))
    sizes = {"PhysicalDeltaX": delta[0], "PhysicalDeltaY": delta[1]}
    kinds = {"RegionSpatialFormat": spatial, "RegionDataType": content}
    return dataset(**edges, **sizes, **kinds, PhysicalUnitsXDirection=units, PhysicalUnitsYDirection=units)


def test_scale_comes_from_calibrated_regions_then_spacing_and_is_never_guessed(tmp_path):
    def scales(**attributes):
        return next(open_frames(write_dicom(tmp_path / "s", COLOUR, **attributes))).scales

    useless = [region((0, 0, 39, 35), (1, 1), units=0), region((0, 30, 39, 35), (0.5, 0.5), spatial=3)]
    regions = [*useless, region((0, 0, 19, 29), (0.25, -0.5)), region((20, 0, 40, 29), (0.125, 0.125))]
    assert scales(SequenceOfUltrasoundRegions=regions, PixelSpacing=[9, 9]) == (
        Scale((2.5, 5), (0, 0, 20, 30)),
        Scale((1.25, 1.25), (20, 0, 40, 30)),
    )
    assert scales(SequenceOfUltrasoundRegions=useless, PixelSpacing=[0.2, 0.1]) == (Scale((0.1, 0.2)),)
    shared = [dataset(PixelMeasuresSequence=[dataset(PixelSpacing=[0.3, 0.3])])]
    assert scales(SharedFunctionalGroupsSequence=shared) == (Scale((0.3, 0.3)),)
    assert scales(SequenceOfUltrasoundRegions=useless) == scales(PixelSpacing=[0, 0]) == ()


@pytest.mark.parametrize(
    ("attributes", "times"),
    [
        ({"FrameTime": 40}, [0, 0.04, 0.08]),
        ({"FrameTimeVector": [0, 30, 70]}, [0, 0.03, 0.1]),
        ({"CineRate": 20}, [0, 0.05, 0.1]),
        ({"FrameTime": 0}, [None] * 3),
    ],
)
def test_times(attributes, times, tmp_path):
    assert [frame.time_s for frame in open_frames(write_dicom(tmp_path / "t", COLOUR, **attributes))] == times


def test_the_catheter_moves_only_between_the_pullbacks_frames(tmp_path):
    motor = {"IVUSPullbackRate": 0.5, "IVUSPullbackStartFrameNumber": 2, "IVUSPullbackStopFrameNumber": 4}
    pullback = read_contents(write_dicom(tmp_path / "p", shades(5), FrameTime=1000, **motor)).pullback
    assert [pullback.position_mm(second) for second in range(5)] == [0, 0, 0.5, 1, 1]


@pytest.mark.parametrize("kind", ["mp4", "mpegts", "h264"])
def test_encapsulated_video(kind, tmp_path):
    frames = shades(12)
    video = write_video(tmp_path / "v", frames, codec="libx264", pixels="yuv420p", kind=kind, crf="5").read_bytes()
    streams = [video[:500], video[500:]]
    path = write_dicom(tmp_path / "d", frames, "YBR_PARTIAL_420", uid.MPEG4HP41F, streams, FrameTime=100)
    assert np.abs(pixels(path) - frames).max() <= 3
    assert [frame.time_s for frame in open_frames(path)] == pytest.approx(np.arange(12) / 10)


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    path, lossless = (
        tmp_path_factory.mktemp("dicom") / "x",
        [imagecodecs.jpeg8_encode(f.copy(), lossless=True) for f in GREY],
    )
    syntaxes = (uid.ImplicitVRLittleEndian, uid.RLELossless, uid.JPEGLSLossless, uid.JPEG2000Lossless)
    files = [write_dicom(path, GREY, "MONOCHROME2", syntax).read_bytes() for syntax in syntaxes]
    return [*files, write_dicom(path, GREY, "MONOCHROME2", uid.JPEGLosslessSV1, lossless).read_bytes()]


@given(st.integers(0, 4), st.integers(132, 1400), st.binary(min_size=1, max_size=6), st.booleans())
def test_damage_gives_frames_or_a_sentence_that_quotes_no_header(samples, which, at, junk, cut):
    data = samples[which][:at] + (b"" if cut else junk + samples[which][at + len(junk) :])
    found = list(salvage_frames(data))
    assert found and not (cut and isinstance(found[-1], Frame))
    for frame in found:
        assert frame.pixels.dtype == np.uint8 if isinstance(frame, Frame) else "secret" not in frame.reason.lower()


def test_pydicom_quotes_no_header_in_a_warning_or_a_log(tmp_path):
    path = write_dicom(tmp_path / "w", COLOUR)
    path.write_bytes(path.read_bytes().replace(IDENTITY["SeriesInstanceUID"][-8:].encode(), b"SECRET.."))
    log = logging.StreamHandler(io.StringIO())
    logging.getLogger().addHandler(log)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert read_contents(path).frames == 3
    logging.getLogger().removeHandler(log)
    assert not caught and not log.stream.getvalue()


def test_an_image_loads_no_clinical_library(tmp_path):
    Image.fromarray(SMOOTH).save(tmp_path / "a.png")
    script = """
import sys
from lesioncap.app.cli.main import main
assert main(["caption", "a.png", "--out", "out", "--threads", "1", "--device", "cpu"]) == 0
assert not {"pydicom", "imagecodecs", "av"} & set(sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", script], cwd=tmp_path).returncode == 0


@pytest.mark.parametrize("keyword", ["Rows", "BitsStored", "BitsAllocated", "SamplesPerPixel"])
def test_a_blank_attribute_is_damage_and_a_bug_of_ours_is_not(keyword, tmp_path, monkeypatch):
    path = write_dicom(tmp_path / "whole", shades(1))
    blank = dcmread(path)
    setattr(blank, keyword, None)
    blank.save_as(tmp_path / "blank")
    with pytest.raises(InputError, match="truncated, damaged or incomplete"):
        read_frame(tmp_path / "blank")
    monkeypatch.setattr("lesioncap.engine.io.dicom.file.scales", lambda: ())
    with pytest.raises(TypeError):
        read_frame(path)
