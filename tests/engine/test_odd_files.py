"""Sound pixels, stored or described in an unusual way, read as their plain twin."""

import io
import struct
import zlib
from contextlib import suppress
from fractions import Fraction

import av
import imagecodecs
import numpy as np
import pytest
from clinical import dataset, jpeg, shades, write_dicom, write_video
from hosting import encoded
from hypothesis import given, settings
from hypothesis import strategies as st
from lesioncap.engine import InputError
from lesioncap.engine.frames import Frame, only_frame, open_frames, read_contents, read_frame, salvage_frames
from lesioncap.engine.io.interlacing import progressive
from PIL import Image, PngImagePlugin
from pydicom import uid

NOISE = np.random.default_rng(0).integers(0, 256, (36, 40, 3), np.uint8)
SMOOTH = np.array(Image.fromarray(NOISE[:2, :2]).resize((64, 48), Image.Resampling.BILINEAR))
GREY = NOISE[..., 0]
H264 = {"codec": "libx264", "pixels": "yuv420p", "crf": "4"}
pytestmark = pytest.mark.filterwarnings("ignore")


def error(source, twin):
    return np.abs(read_frame(source).astype(int) - np.atleast_3d(twin)).mean()


def exif(*entries, tail=b""):
    """A turn by a quarter, and more entries of tag, type, count and value."""
    entries = [(274, 3, 1, 6), *entries]
    body = b"".join(struct.pack("<HHII", *entry) for entry in entries)
    return b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(entries)) + body + bytes(4) + tail


def chunk(kind, body, crc=None):
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", crc or zlib.crc32(kind + body))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_an_odd_exif_value_costs_neither_the_pixels_nor_their_orientation(kind):
    odd = exif((282, 10, 1, 38), tail=struct.pack("<ii", -1, 0))
    assert error(encoded(np.rot90(SMOOTH), kind, exif=odd, quality=98), SMOOTH) < 2
    assert error(encoded(SMOOTH, kind, exif=b"Exif\0\0XX*\0junk", quality=98), SMOOTH) < 2


@pytest.mark.parametrize("before", [b"IDAT", b"IEND"])
@pytest.mark.parametrize(
    "extra",
    [chunk(b"tEXt", b"a\0b", crc=1), chunk(b"zTXt", b"a\0\0" + zlib.compress(bytes(2**21))), chunk(b"pHYs", b"\1")],
    ids=["checksum", "long", "short"],
)
def test_a_damaged_png_chunk_is_left_out(before, extra):
    data = encoded(np.rot90(NOISE), exif=exif())
    at = data.index(before) - 4
    assert error(data[:at] + extra + data[at:], NOISE) == 0


def test_a_damaged_jpeg_segment_is_left_out():
    data = jpeg(np.rot90(SMOOTH), exif=exif())
    assert error(data[:2] + b"\xff\xe2\x00\x0eICC_PROFILE\0" + data[2:], SMOOTH) < 2


@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
def test_fewer_bits_in_sixteen_are_as_bright_as_the_plain_frame(bits, tmp_path):
    deep = np.rint(NOISE * ((2**bits - 1) / 255)).astype(np.uint16)
    opaque = np.dstack([deep, np.full_like(deep[..., 0], 65535)])
    png, planes = imagecodecs.png_encode(deep), np.ascontiguousarray(deep.transpose(2, 0, 1))
    twins = [deep, opaque, png, Image.open(io.BytesIO(png)), imagecodecs.png_encode(opaque)]
    twins += [
        imagecodecs.tiff_encode(deep),
        imagecodecs.tiff_encode(planes, photometric="rgb", planarconfig="separate"),
    ]
    assert [error(twin, NOISE) for twin in (*twins, write_dicom(tmp_path / "c", [deep]))] == [0] * 8
    assert (
        error(encoded(deep[..., 0]), GREY)
        == error(write_dicom(tmp_path / "g", [deep[..., 0]], "MONOCHROME2"), GREY)
        == 0
    )


def test_a_dark_frame_that_was_widened_stays_dark():
    assert error(NOISE // 8 * np.uint16(257), NOISE // 8) == 0


def test_an_alpha_of_one_value_is_padding():
    padded = np.dstack([NOISE, np.zeros_like(GREY)])
    assert error(padded, NOISE) == error(encoded(padded), NOISE) == 0
    assert np.array_equal(read_frame(padded[..., [2, 1, 0, 3]], bgr=True), NOISE)


def test_every_format_states_its_oblong_pixels(tmp_path):
    wide = [
        *(encoded(SMOOTH, kind, dpi=(300, 400)) for kind in ("JPEG", "PNG", "TIFF", "BMP")),
        write_dicom(tmp_path / "a", [SMOOTH], PixelSpacing=[0.03, 0.04]),
        write_dicom(tmp_path / "b", [SMOOTH], PixelAspectRatio=[3, 4]),
        *(write_video(tmp_path / name, [SMOOTH], aspect=Fraction(4, 3), **H264) for name in ("v.mp4", "v.mkv", "v.ts")),
        write_video(tmp_path / "turned.mp4", [SMOOTH], aspect=Fraction(3, 4), rotation=90, **H264),
        encoded(SMOOTH, "JPEG", dpi=(400, 300), exif=exif()),
    ]
    assert [only_frame(source).pixel_aspect for source in wide] == pytest.approx([4 / 3] * 11, abs=1e-3)
    assert only_frame(encoded(SMOOTH, "JPEG", dpi=(1, 72))).pixel_aspect == 1


@pytest.mark.parametrize("turns", range(4))
@pytest.mark.parametrize("mirrored", [False, True])
def test_a_display_matrix_turns_and_mirrors(turns, mirrored, tmp_path):
    data = bytearray(write_video(tmp_path / "v.mov", [NOISE], codec="png", pixels="rgb24").read_bytes())
    # A stored step (x, y) is shown as (x, y) times the matrix, with y downwards.
    matrix = np.linalg.matrix_power(np.array([[0, -1], [1, 0]]), turns) * [-1 if mirrored else 1, 1]
    (a, b), (c, d) = (65536 * matrix).tolist()
    at = data.index(b"tkhd") + 44
    data[at : at + 20] = struct.pack(">5i", a, b, 0, c, d)
    assert error(bytes(data), np.rot90(NOISE, turns)[:, :: -1 if mirrored else 1]) == 0


@pytest.mark.parametrize(("size", "usual"), [((576, 720), "ITU601"), ((720, 1280), "ITU709")])
def test_untagged_video_has_its_sizes_matrix_unless_an_option_overrules_it(size, usual, tmp_path):
    red = np.full((*size, 3), (200, 40, 60), np.uint8)
    for matrix, option in (("ITU601", "bt601"), ("ITU709", "bt709")):
        planes = av.VideoFrame.from_ndarray(red, "rgb24").reformat(format="yuv420p", dst_colorspace=matrix).to_ndarray()
        with av.open(str(path := tmp_path / "v.mp4"), "w") as file:
            stream = file.add_stream("libx264", width=size[1], height=size[0], options={"preset": "ultrafast"})
            file.mux([*stream.encode(av.VideoFrame.from_ndarray(planes, "yuv420p")), *stream.encode()])
        assert (error(path, red) < 3) == (matrix == usual)
        assert np.abs(next(open_frames(path, colour_matrix=option)).pixels - red.astype(int)).mean() < 3
    with pytest.raises(InputError, match="colour_matrix is one of"):
        next(open_frames(path, colour_matrix="709"))


def test_interlaced_video_loses_its_combing(tmp_path):
    plain = np.repeat(np.repeat(NOISE[:1, :8], 64, 0), 8, 1)
    combed = plain.copy()
    combed[1::2] = np.roll(plain, 4, 1)[1::2]
    path = write_video(tmp_path / "v.mp4", [combed], codec="libx264", pixels="yuv444p", crf="1", flags="+ildct+ilme")
    assert np.abs(combed - plain.astype(int)).mean() > 15 and error(path, plain) < 3


def test_a_combed_frame_is_deinterlaced_though_nothing_marks_it(mini, frames):
    combed = frames[0].copy()
    combed[1::2] = np.roll(frames[0], 12, 1)[1::2]
    plain, mended = (mini.pipeline.probe(frame).image.astype(int) for frame in (frames[0], combed))
    assert np.abs(mended - plain).mean() < 0.5 * np.abs(combed - frames[0].astype(int)).mean()
    assert progressive(combed) is not combed and all(progressive(frame) is frame for frame in (*frames, NOISE, SMOOTH))


def test_one_stale_matroska_duration_is_no_cut_and_a_cut_needs_no_tag(tmp_path):
    data = write_video(tmp_path / "v.mkv", [np.roll(NOISE, at, 0) for at in range(20)]).read_bytes()
    tag, duration = b"00:00:02.0", struct.pack(">d", 2000)
    assert tag in data and duration in data
    for old, new in ((tag, b"00:00:09.0"), (tag, b"soon\xff\xfe:nan"), (duration, struct.pack(">d", 9000))):
        assert len(list(open_frames(data.replace(old, new)))) == read_contents(data.replace(old, new)).frames == 20
    untagged = data.replace(b"DURATION", b"LANGUAGE")
    assert len(list(open_frames(untagged))) == 20
    assert "cut short" in list(salvage_frames(untagged[: len(data) // 3]))[-1].reason


def test_deep_grey_goes_through_its_tables(tmp_path):
    def table(first, values):
        made = dataset()
        made.add_new("LUTDescriptor", "US", [len(values), first, 16])
        made.add_new("LUTData", "OW", values.astype("<u2").tobytes())
        return [made]

    ramp, stored = np.arange(256), [GREY + np.uint16(700)]
    for attributes, twin in (
        ({"VOILUTSequence": table(700, 257 * ramp)}, GREY),
        ({"VOILUTSequence": table(600, 4095 * ramp // 255), "RescaleSlope": 1, "RescaleIntercept": -100}, GREY),
        ({"ModalityLUTSequence": table(700, 255 - ramp), "WindowCenter": 128, "WindowWidth": 256}, 255 - GREY),
        ({"WindowCenter": 828, "WindowWidth": 256, "PresentationLUTShape": "INVERSE"}, 255 - GREY),
    ):
        assert error(write_dicom(tmp_path / "t", stored, "MONOCHROME2", BitsStored=12, **attributes), twin) == 0


def test_each_frame_of_an_enhanced_image_has_its_own_window_and_scale(tmp_path):
    def groups(offset, spacing):
        window = dataset(WindowCenter=128 + offset, WindowWidth=256)
        return dataset(FrameVOILUTSequence=[window], PixelMeasuresSequence=[dataset(PixelSpacing=[spacing] * 2)])

    stored, own = [GREY + np.uint16(0), GREY + np.uint16(900)], [groups(0, 0.02), groups(900, 0.03)]
    frames = list(open_frames(write_dicom(tmp_path / "e", stored, "MONOCHROME2", PerFrameFunctionalGroupsSequence=own)))
    assert all(np.array_equal(frame.pixels[..., 0], GREY) for frame in frames)
    assert [frame.scales[0].mm_per_pixel for frame in frames] == [(0.02, 0.02), (0.03, 0.03)]


def test_dicom_that_a_codec_reads_is_read(tmp_path):
    data = write_dicom(tmp_path / "a", [NOISE]).read_bytes()
    at = data.index(b"\x28\x00\x02\x00US")
    assert error(data[:at] + b"\xfe\xff\x00\xe0" + bytes(4) + data[at:], NOISE) == 0  # a stray item tag
    for syntax in (uid.JPEG2000Lossless, uid.JPEGLSLossless):
        assert error(write_dicom(tmp_path / "p", [NOISE], syntax=syntax, PlanarConfiguration=1), NOISE) == 0
    for stream in (jpeg(SMOOTH)[:-2], jpeg(SMOOTH) + 64 * b"\x20"):  # no end marker, and padding after it
        assert error(write_dicom(tmp_path / "j", [SMOOTH], "YBR_FULL_422", uid.JPEGBaseline8Bit, [stream]), SMOOTH) < 2


@pytest.mark.parametrize(("stored", "kind", "bits"), [(NOISE, "RGB", 8), (GREY * np.uint16(16), "MONOCHROME2", 12)])
def test_jpeg_xl_in_dicom(stored, kind, bits, tmp_path):
    streams = [imagecodecs.jpegxl_encode(stored, lossless=True, bitspersample=bits)] * 2
    data = write_dicom(tmp_path / "x", [stored] * 2, kind, uid.HTJ2KLossless, streams, BitsStored=bits).read_bytes()
    frames = list(open_frames(data.replace(uid.HTJ2KLossless.encode(), b"1.2.840.10008.1.2.4.110")))
    twin = read_frame(write_dicom(tmp_path / "plain", [stored], kind, BitsStored=bits))
    assert len(frames) == 2 and np.array_equal(frames[1].pixels, twin)


def test_a_damaged_page_or_frame_costs_only_itself(mini, frames, tmp_path):
    streams = [jpeg(frames[0]), jpeg(frames[0])[:900], jpeg(frames[1])]
    cine = write_dicom(tmp_path / "d", frames[:3], "YBR_FULL_422", uid.JPEGBaseline8Bit, streams, FrameTime=40)
    assert [(r.status, r.time_s) for r in mini.caption_many([cine])] == [("ok", 0), ("error", 0.04), ("ok", 0.08)]
    pages = encoded(
        NOISE, "TIFF", save_all=True, append_images=[Image.fromarray(NOISE)] * 2, compression="tiff_deflate"
    )
    middle = len(pages) // 2
    found = salvage_frames(pages[:middle] + bytes(99) + pages[middle + 99 :])
    assert [isinstance(frame, Frame) for frame in found] == [True, False, True]
    assert [isinstance(frame, Frame) for frame in salvage_frames(pages[:middle])] == [True, False]


@pytest.fixture(scope="module")
def described(tmp_path_factory):
    """Files with much metadata, each with the span of bytes that holds it, and whether its pixels must survive."""
    folder, text, tags = tmp_path_factory.mktemp("described"), PngImagePlugin.PngInfo(), Image.Exif()
    text.add_text("Comment", "x" * 30, zip=True)
    tags.update({274: 1, 282: 72.0, 283: 72.0, 296: 2, 270: "A frame", 34665: {36867: "2024:02:29 10:15:00"}})
    files = []
    for kind in ("JPEG", "PNG", "WEBP"):
        data = encoded(SMOOTH, kind, exif=tags, pnginfo=text, dpi=(72, 72), icc_profile=bytes(60))
        start = data.index(b"MM\0*")
        files.append((data, range(start, start + len(tags.tobytes()) - 14), True))
        files.append((data, range(8, min(400, len(data))), False))
    files.append((encoded(SMOOTH, "TIFF", exif=tags.tobytes()), range(4, 300), False))
    region = dataset(RegionDataType=1, RegionSpatialFormat=1, PhysicalDeltaX=0.002, RegionLocationMaxX1=9)
    about = {"FrameTime": 40, "WindowCenter": 9, "WindowWidth": 9, "PixelSpacing": [1, 2], "IVUSPullbackRate": 1}
    data = write_dicom(folder / "d", shades(2), SequenceOfUltrasoundRegions=[region], **about).read_bytes()
    files.append((data, range(132, data.index(b"\xe0\x7f\x10\x00")), False))
    for name in ("v.mp4", "v.mkv", "v.avi"):
        files.append((write_video(folder / name, shades(2), **H264).read_bytes(), range(700), False))
    return files


EDITS = st.lists(
    st.tuples(st.integers(0, 10**6), st.sampled_from([0, 1, 0x7F, 0xFF]) | st.integers(0, 255)), max_size=6
)


@settings(max_examples=600)
@given(st.integers(0, 10), EDITS)
def test_damaged_metadata_raises_only_input_errors_and_loses_no_other_record(described, mini, which, edits):
    original, span, survives = described[which]
    data = bytearray(original)
    for at, value in edits:
        data[span[at % len(span)]] = value
    with suppress(InputError):
        read_contents(bytes(data))
    before, *own, after = mini.caption_many([NOISE * 0, bytes(data), NOISE * 0], max_tokens=8)
    assert before.status == after.status == "unsuitable" and own
    assert not any("bug" in str(result.reason) or (survives and result.status == "error") for result in own)
