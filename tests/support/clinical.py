"""Makes the DICOM files, videos and IVUS results that tests need."""

import io
import shutil
import subprocess
from fractions import Fraction
from functools import partial
from itertools import repeat

import av
import imagecodecs
import numpy as np
import pytest
from lesioncap.engine import Result
from lesioncap.engine.families.ivus.fields import Arc, Vessel
from lesioncap.engine.result import NOTICE, Grade, Region, Token
from PIL import Image
from pydicom import Dataset, uid
from pydicom.dataset import FileMetaDataset
from pydicom.encaps import encapsulate

MODEL = {"name": "test-model", "precision": "fp32", "notice": NOTICE}
IDENTITY = {
    "PatientName": "Żółć^Secretname",
    "PatientID": "SECRETID42",
    "PatientBirthDate": "19470311",
    "PatientSex": "F",
    "AccessionNumber": "SECRETACC",
    "ReferringPhysicianName": "Secretdoctor^A",
    "InstitutionName": "Secret Hospital",
    "StudyID": "SECRETSTUDY",
    "StudyDate": "20240229",
    "StudyTime": "101500",
    "StudyInstanceUID": "1.2.826.0.1.3680043.8.498.777001",
    "SeriesInstanceUID": "1.2.826.0.1.3680043.8.498.777002",
}


def dataset(**attributes):
    made = Dataset()
    made.update(attributes)
    return made


def write_dicom(path, frames, photometric="RGB", syntax=uid.ExplicitVRLittleEndian, streams=None, **attributes):
    """`streams` are ready-made fragments. An attribute given as None is left out."""
    frames = np.asarray(frames)
    made = dataset(
        SpecificCharacterSet="ISO_IR 192",
        SOPClassUID=uid.UltrasoundMultiFrameImageStorage if len(frames) > 1 else uid.UltrasoundImageStorage,
        SOPInstanceUID=uid.generate_uid(entropy_srcs=[path.name]),
        Modality="US",
        NumberOfFrames=len(frames),
        Rows=frames.shape[1],
        Columns=frames.shape[2],
        SamplesPerPixel=3 if frames.ndim == 4 else 1,
        PhotometricInterpretation=photometric,
        BitsAllocated=8 * frames.itemsize,
        BitsStored=8 * frames.itemsize,
        HighBit=attributes.get("BitsStored", 8 * frames.itemsize) - 1,
        PixelRepresentation=int(frames.dtype.kind == "i"),
        PixelData=encapsulate(streams, has_bot=False) if streams else frames.tobytes(),
        **IDENTITY,
        **({"PlanarConfiguration": 0} if frames.ndim == 4 else {}),
    )
    for keyword, value in attributes.items():
        made.pop(keyword, None) if value is None else setattr(made, keyword, value)
    made["PixelData"].VR = "OB" if streams or frames.itemsize == 1 else "OW"
    made.file_meta = FileMetaDataset(dataset(TransferSyntaxUID=syntax))
    if syntax.is_compressed and not streams:
        if syntax == uid.RLELossless:
            made.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
            made.compress(syntax)
        else:
            j2k = partial(imagecodecs.jpeg2k_encode, codecformat="j2k", level=0, mct=False)
            encode = imagecodecs.jpegls_encode if syntax == uid.JPEGLSLossless else j2k
            made.add_new("PixelData", "OB", encapsulate([encode(np.ascontiguousarray(frame)) for frame in frames]))
    path.parent.mkdir(parents=True, exist_ok=True)
    made.save_as(path, enforce_file_format=True)
    return path


def write_video(
    path, frames, times=None, codec="ffv1", pixels="bgr0", kind=None, matrix=None, rotation=0, aspect=None, **options
):
    """Lossless unless told otherwise, and ten frames a second unless `times` are given."""
    with av.open(
        str(path), "w", kind, container_options={"movflags": "faststart"} if path.suffix == ".mp4" else {}
    ) as file:
        stream = file.add_stream(codec, rate=10, options={"threads": "1", **options})
        stream.cctx.height, stream.cctx.width = frames[0].shape[:2]
        stream.cctx.pix_fmt, tick = pixels, Fraction(1, 10 if times is None else 1000)
        stream.codec_context.time_base = tick
        if matrix:
            stream.codec_context.colorspace = 1  # BT.709
        if aspect:
            stream.codec_context.sample_aspect_ratio = stream.sample_aspect_ratio = aspect
        if rotation:
            stream.set_display_rotation(rotation)
        for index, picture in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(picture, "rgb24").reformat(format=pixels, dst_colorspace=matrix)
            frame.pts, frame.time_base = index if times is None else round(1000 * times[index]), tick
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    return path


def jpeg(picture, **options):
    file = io.BytesIO()
    Image.fromarray(picture).save(file, "JPEG", quality=98, **options)
    return file.getvalue()


def shades(count, side=32):
    """Flat frames that can be told apart after lossy coding."""
    return [np.full((side, side, 3), 20 + 7 * index % 210, np.uint8) for index in range(count)]


def tool(*command):
    if not shutil.which(command[0]):
        pytest.skip(f"needs {command[0]}")
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stderr
    return done


def graded(frame, label, time_s=None, source=None, supplied=None):
    """A label of None is an unsuitable frame."""
    if label is None:
        return Result(source, frame, "unsuitable", "It is dark.", time_s=time_s, model=MODEL)
    grade = Grade(label, {name: 0.8 if name == label else 0.1 for name in ("0-1", "2", "3")}, supplied)
    regions = [Region("evidence", [at, at, at + 11, at + 11], [square(at + 5, 5)], "centre", 0.5) for at in (2, 18)]
    tokens = [Token("MES", None), Token(f" {label}:", 0), Token(" disease.", 1)]
    return Result(
        source, frame, "ok", None, f"MES {label}: disease.", grade, regions, tokens, time_s=time_s, model=MODEL
    )


def square(centre, half):
    low, high = centre - half, centre + half
    return [[low, low], [high, low], [high, high], [low, high]]


def vessel(frame, half, time_s=None, source=None, mm=0.1):
    """A square vessel 25 pixels across in a frame of 32, with a lumen of 2 * half + 1 and one plaque."""
    lumen, whole = (2 * half + 1) ** 2, 25**2
    areas = (round(lumen * mm**2, 4), round(whole * mm**2, 4)) if mm else (None, None)
    shape = [[[4, 4], [28, 4], [28, 6], [4, 6]]]
    plaque = Region("plaque", [4, 4, 29, 7], shape, "11 to 1 o'clock", 1.0, "A plaque.", Arc(11, 1, 60), 75)
    return Result(
        *(source, frame, "ok", None, "A plaque.", None, [plaque], [Token("A", 0), Token(" plaque.", 0)]),
        time_s=time_s,
        wall=[square(16, 12), square(16, half)],
        lumen=[square(16, half)],
        vessel=Vessel(lumen, whole, 1 - lumen / whole, *areas),
        mm_per_pixel=mm and [mm, mm],
        model=MODEL,
    )


def record(path, results, out, family="plaquecap", numbers=None):
    """Runs the writers over ready-made results. `numbers` are their files' places in the run, if several."""
    from types import SimpleNamespace

    from lesioncap.app.batch.inputs import find_inputs
    from lesioncap.app.batch.run import run
    from lesioncap.app.batch.worker import Options, Outcome

    manifest = SimpleNamespace(family=family, labels=("0-1", "2", "3"))
    outcomes = map(Outcome, numbers or repeat(0), results)
    return run(find_inputs([path]), lambda _: outcomes, Options(), manifest, out, True)
