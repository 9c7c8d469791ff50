import io
import json
import shutil
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pydicom
import pytest
from clinical import tool, vessel, write_dicom
from lesioncap.app.cli.main import main
from lesioncap.engine import Captioner, Frame, InputError
from lesioncap.sdk import Study, overlay
from PIL import Image


def test_the_overlay_the_summary_and_the_report_are_the_command_lines(mini, frames, tmp_path):
    cine = write_dicom(tmp_path / "cine.dcm", frames[:3], FrameTime=1000)
    assert main(["caption", str(cine), "--out", str(tmp_path / "out")]) == 0
    study, results = Study(mini), list(mini.caption_many([cine]))
    study.add(results[1])
    assert study.summary()["headline"].startswith("Grade: MES 0-1")
    with pytest.raises(InputError, match="in order"):
        study.add(results[0])
    study = Study(mini)
    for result in results:
        study.add(result)
        study.summary()
    assert json.loads(json.dumps(study.summary())) == json.loads((tmp_path / "out/summary.json").read_text())
    assert np.array_equal(overlay(mini, frames[0], results[0]), Image.open(tmp_path / "out/cine.overlay.png"))
    assert study.report().count("data:image/jpeg") == 3
    ours, theirs = (
        pydicom.dcmread(io.BytesIO(study.dicom()["cine.sr.dcm"])),
        pydicom.dcmread(tmp_path / "out/dicom/cine.sr.dcm"),
    )
    texts = [[element.value for element in made.iterall() if element.VR == "UT"] for made in (ours, theirs)]
    assert texts[0] == texts[1] and ours.PatientID == "SECRETID42"
    write_dicom(cine, frames[3:5], PatientID="ANOTHER")
    with pytest.raises(InputError, match="changed"):
        study.dicom()


def test_dicom_in_memory_gets_a_report_and_a_segmentation_that_a_pacs_takes(tiny_plaque, tmp_path):
    data = write_dicom(tmp_path / "a.dcm", np.zeros((2, 32, 32, 3), np.uint8), FrameTime=100).read_bytes()
    with Captioner.load(tiny_plaque.folder, "cpu", 1) as captioner:
        study = Study(captioner)
    for index in range(2):
        study.add(vessel(index, 4, index / 10), data)
    for name, file in study.dicom().items():
        (tmp_path / name).write_bytes(file)
    if not shutil.which("storescp"):
        pytest.skip("needs storescp")
    (pacs := tmp_path / "pacs").mkdir()
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as pool:
        port = str(listener.getsockname()[1])
        sent = pool.submit(tool, "storescu", "--required", "127.0.0.1", port, *tmp_path.glob("file*.dcm"))
        listener.settimeout(60)
        with listener.accept()[0] as connection:  # handed over as inetd would, so that nothing listens beyond loopback
            subprocess.run(["storescp", "--inetd"], cwd=pacs, stdin=connection, stdout=connection, timeout=60)
        sent.result()
    assert {pydicom.dcmread(path).Modality for path in pacs.iterdir()} == {"SR", "SEG"}


def test_frames_with_no_file_form_a_recording_or_stills(mini, frames):
    severe, mild = mini.caption(Frame(frames[0])), mini.caption(frames[1])
    study = Study(mini)
    assert study.summary()["headline"] == "No frame could be judged." and study.dicom() == {}
    for index in range(8):
        study.add(replace(severe if index > 3 else mild, frame=index, time_s=float(index)))
    for _ in range(2):
        study.add(mild)
    recording, stills = study.summary()["series"]
    assert recording["conclusions"][0] == "Worst sustained grade: MES 3, from 0:04.0 to 0:07.0."
    assert stills["frames"]["ok"] == 2 and not stills["recording"] and "MES 3" in study.report()
