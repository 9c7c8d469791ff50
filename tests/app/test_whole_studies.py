"""Every file is accounted for, no two patients are merged, and no result outlives its file."""

import json
import os
import shutil
from pathlib import Path

import pytest
from clinical import IDENTITY, jpeg, write_dicom, write_video
from lesioncap.app.batch import run
from lesioncap.app.cli import caption as command
from lesioncap.app.cli.main import main
from lesioncap.calibration.dataset import read_samples
from lesioncap.engine import frames as engine_frames
from pydicom import dcmread

OTHER = {"PatientName": "Other^Secretname", "PatientID": "SECRETID43"}


@pytest.fixture(autouse=True)
def in_a_folder(mini, monkeypatch, tmp_path):
    monkeypatch.setattr(command, "load", lambda _: mini)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def caption(capsys):
    def call(*arguments):
        code = main(["caption", *map(str, arguments), "--json"])
        out, err = capsys.readouterr()
        return code, [json.loads(line) for line in out.splitlines()], err

    return call


def put(name, data):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(data)


def summary(name="out/summary.json"):
    return json.loads(Path(name).read_text())


def test_each_file_is_captioned_once_reported_or_counted(caption, frames, monkeypatch):
    for name in ("s/3.jfif", "s/IMG.001", "s/z/a.jpg", "s/locked/b.jpg", "elsewhere/c.jpg", "s/.hidden.jpg"):
        put(name, jpeg(frames[0]))
    put("s/notes.txt", b"no frame")
    put("s/phone.heic", b"\0\0\0\x18ftypheic")
    for link, target in (("linked", "../elsewhere"), ("loop", "."), ("best.jpg", "z/a.jpg"), ("lost", "nowhere")):
        Path("s", link).symlink_to(target)
    os.mkfifo("s/p.jpg")
    scandir = os.scandir

    def guarded(path):
        if str(path) == "s/locked":
            raise PermissionError(13, "Permission denied")
        return scandir(path)

    monkeypatch.setattr(os, "scandir", guarded)
    code, records, err = caption("s", "s/z", "s/3.jfif", "./s/3.jfif", "--out", "out")
    by_status = {status: [r["source"] for r in records if r["status"] == status] for status in ("ok", "error")}
    assert code == 1 and by_status == {
        "ok": ["s/IMG.001", "s/linked/c.jpg", "s/z/a.jpg", "s/3.jfif"],
        "error": ["s/locked", "s/lost", "s/p.jpg", "s/phone.heic"],
    }
    passed_over = {entry["source"] for entry in summary()["passed_over"]}
    assert passed_over == {"s/.hidden.jpg", "s/notes.txt", "s/best.jpg", "s/loop", "s/z", "s/3.jfif"}
    assert "Files passed over:" in err and "(4 unreadable)" in summary()["headline"]


def test_a_data_folder_follows_links_and_reads_by_content(frames):
    put("elsewhere/IMG.001", jpeg(frames[0]))
    Path("data").mkdir()
    Path("data/Mayo 3").symlink_to("../elsewhere")
    assert [(sample.file.name, sample.mes) for sample in read_samples(Path("data"))] == [("IMG.001", (3,))]


def test_a_named_pipe_is_read_and_never_waited_for_without_a_writer(caption, frames, monkeypatch):
    monkeypatch.setattr(engine_frames, "_WRITER_SECONDS", 0.01)
    os.mkfifo("p.jpg")
    assert "nothing was written to it" in caption("p.jpg")[1][0]["reason"]
    for frame, label in ((frames[0], "3"), (frames[1], "0-1")):
        reader, writer = os.pipe()
        os.write(writer, jpeg(frame))
        os.close(writer)
        os.dup2(reader, 99)
        assert caption("/dev/fd/99", "--out", "out")[1][0]["grade"]["label"] == label
        os.close(reader), os.close(99)


def test_the_overall_result_comes_first(caption, frames):
    put("s/caecum/1.jpg", jpeg(frames[1]))
    put("s/rectum/1.jpg", jpeg(frames[0]))
    err = caption("s", "--out", "out")[2]
    assert (
        err.splitlines()[0]
        == summary()["headline"]
        == "Worst grade overall: MES 3, in 1 of 2 series, namely s/rectum/1.jpg."
    )
    assert [series["result"] for series in summary()["series"]] == ["MES 0-1", "MES 3"]


def test_a_cut_or_sampled_recording_says_so_first(caption, frames):
    data = write_video(Path("v.mkv"), [frames[1]] * 30).read_bytes()
    put("v.mkv", data[: len(data) // 3])
    put("a.jpg", jpeg(frames[1]))
    _, records, err = caption("v.mkv", "--every", "0.2s")
    assert err.split(" Lesions")[0].endswith(
        ", sampling one frame every 0.2 s; the file could not be read past 0:00.8 of 0:03.0."
    )
    assert (
        records[0]["sampling"] == "one frame every 0.2 s" and caption("a.jpg", "--every", "5")[1][0]["sampling"] is None
    )


@pytest.mark.parametrize("removed", [(), ("SeriesInstanceUID",), ("SeriesInstanceUID", "StudyInstanceUID")])
def test_two_patients_are_never_one_series(caption, frames, removed):
    for name, frame, patient in (("1", 0, {}), ("2", 0, {}), ("3.jpg", 1, OTHER)):
        write_dicom(Path("s", name), [frames[frame]], **dict.fromkeys(removed), **patient)
    assert caption("s", "--out", "out")[0] == 0
    assert [series["result"] for series in summary()["series"]] == ["MES 3", "MES 0-1"]
    assert summary()["headline"].endswith("they are of 2 patients.")
    one, two, other = (dcmread(f"out/dicom/{stem}.sr.dcm") for stem in "123")
    assert one.SeriesInstanceUID == two.SeriesInstanceUID != other.SeriesInstanceUID
    assert one.StudyInstanceUID == two.StudyInstanceUID
    assert (one.StudyInstanceUID == other.StudyInstanceUID) == ("StudyInstanceUID" not in removed)


def test_files_that_name_no_one_share_no_study(caption, frames):
    for name in "12":
        write_dicom(Path("s", name), frames[:1], **dict.fromkeys(IDENTITY))
    caption("s", "--out", "out")
    assert len({dcmread(path).StudyInstanceUID for path in Path("out/dicom").iterdir()}) == 2


@pytest.mark.parametrize("when", ["caption_many", "write_reports"])
def test_a_file_replaced_during_the_run_gets_no_report(when, caption, mini, frames, monkeypatch):
    path = write_dicom(Path("IM1.dcm"), frames[:1])
    owner, before = (mini if when == "caption_many" else run), path.stat()
    real = getattr(owner, when)

    def replacing(*arguments, **options):
        write_dicom(path, frames[1:2], PatientID=OTHER["PatientID"])  # of the same size and time
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
        return real(*arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(owner, when, replacing)
        code, records, err = caption(path, "--out", "out")
    assert code == 1 and "changed while the run went on" in err + str(records)
    assert not list(Path("out/dicom").iterdir()) and "data:image/jpeg" not in Path("out/report.html").read_text("utf-8")
    assert caption(path, "--out", "out")[1][0]["grade"]["label"] == "0-1"


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("results.jsonl", lambda data: data[: data.index(b"\n") + 1]),
        ("results.jsonl", lambda data: data[:-9]),
        ("results.jsonl", lambda data: bytes(99) + data[99:]),
        ("report.html", lambda data: data[:99]),
        ("dicom/2.sr.dcm", lambda data: data[:99]),
        ("summary.json", lambda data: b""),
        (".lesioncap/1.json", lambda data: b""),
        (".lesioncap/1.json", lambda data: b"[1]"),
    ],
)
def test_a_run_that_is_no_longer_whole_is_computed_again(name, spoil, caption, frames):
    put("s/1.jpg", jpeg(frames[1]))
    write_dicom(Path("s/2"), frames[:1], **dict.fromkeys(IDENTITY))
    caption("s", "--out", "out")
    put(f"out/{name}", spoil(Path("out", name).read_bytes()))
    code, records, err = caption("s", "--out", "out")
    assert (code, len(records)) == (0, 2) and "finished before" not in err
    assert summary("out/summary-2.json")["headline"].startswith("Highest grade: MES 3")
    assert "finished before" in caption("s", "--out", "out")[2]


def test_a_name_that_is_also_a_bundles_folder_is_refused_with_both(caption, mini_bundle, frames, capsys):
    put("a.jpg", jpeg(frames[0]))
    shutil.copytree(mini_bundle.folder, "lux-base")
    Path("lux-mini").symlink_to("lux-base")
    code, records, err = caption("a.jpg", "--model", "lux-base")
    assert (code, records) == (1, []) and "both a reference model and your own ./lux-base" in err
    assert main(["info", "./lux-base"]) == main(["info"]) == 0 and main(["info", "lux-mini"]) == 1
