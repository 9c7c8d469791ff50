import csv
import errno
import json
import shutil
import subprocess
import sys
import tracemalloc
from contextlib import redirect_stdout
from os import devnull
from pathlib import Path

import pytest
from clinical import IDENTITY, dataset, graded, record, shades, write_dicom, write_video
from filelock import FileLock
from lesioncap.app.cli import caption as command
from lesioncap.app.cli.main import main
from lesioncap.engine.frames import Scale
from PIL import Image
from pydicom import uid
from pydicom.dataset import FileMetaDataset


@pytest.fixture(autouse=True)
def one_model(mini, monkeypatch):
    monkeypatch.setattr(command, "load", lambda _: mini)


def caption(*arguments):
    return main(["caption", *map(str, arguments)])


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def rows(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def assert_each_once(out, count):
    records = lines(out / "results.jsonl")
    assert [r["frame"] for r in records] == [int(row["frame"]) for row in rows(out / "results.csv")] == [*range(count)]
    assert sorted(path.name for path in out.glob("*.png")) == sorted(Path(r["overlay"]).name for r in records)
    assert sum(json.loads((out / "summary.json").read_text())["series"][0]["frames"].values()) == count


def test_a_study_folder_with_strays_keeps_its_identifiers_to_itself(tmp_path, frames, capfd):
    study = tmp_path / "étude"
    write_dicom(study / "S1/SE1/IM1", frames[:3], FrameTime=40)
    write_dicom(study / "S1/SE2/IM1", frames[:1])
    (study / "S1/SE2/IM2").write_bytes((study / "S1/SE2/IM1").read_bytes()[:5000])
    index = dataset(PatientName="Secretname")
    index.file_meta = FileMetaDataset(dataset(TransferSyntaxUID=uid.ExplicitVRLittleEndian))
    index.file_meta.update(
        {"MediaStorageSOPClassUID": uid.MediaStorageDirectoryStorage, "MediaStorageSOPInstanceUID": "1.2"}
    )
    index.save_as(study / "DICOMDIR", enforce_file_format=True)
    for name in ("README", "viewer.exe", "code.ts"):
        (study / name).write_text("Greetings" * 200)
    out = study / "out"
    for path in (study / "DICOMDIR", study):  # the second run finds the first's outputs among its inputs
        assert caption(path, "--out", out, "--json") == 1
    printed = capfd.readouterr()
    records = lines(out / "results.jsonl")
    assert [json.loads(line) for line in printed.out.splitlines()] == records * 2
    assert [(r["status"], r["time_s"]) for r in records] == [
        *[("ok", 0), ("ok", 0.04), ("ok", 0.08), ("ok", None), ("error", None)]
    ]
    assert sorted(path.name for path in (out / "dicom").iterdir()) == ["IM1-2.sr.dcm", "IM1.sr.dcm"]
    written = [path for path in out.rglob("*") if path.suffix in (".json", ".jsonl", ".csv", ".html")]
    text = printed.out + printed.err + "".join(path.read_text(encoding="utf-8") for path in written)
    assert len(written) == 5 and "secret" not in text.lower()
    assert not any(IDENTITY[key] in text for key in ("PatientBirthDate", "StudyDate", "StudyInstanceUID"))


def test_a_killed_run_continues_with_each_frame_once(tmp_path, frames, capsys):
    video, out = write_video(tmp_path / "v.mkv", [frame[::2, ::2].copy() for frame in frames] * 3), tmp_path / "out"
    script = "import sys; from lesioncap.app.cli.main import main; main(sys.argv[1:])"
    arguments = ["caption", video, "--out", out, "--json", "--threads", "1", "--device", "cpu"]
    with subprocess.Popen([sys.executable, "-c", script, *arguments], stdout=subprocess.PIPE) as process:
        for _ in range(10):
            process.stdout.readline()
        process.kill()
    kept = (out / "results.jsonl").read_bytes().rpartition(b"\n")[0]
    assert 9 <= kept.count(b"\n") < 35
    with (out / "results.jsonl").open("ab") as file:
        file.write(b'{"source": "torn')
    assert caption(video, "--out", out, "--json") == 0
    assert_each_once(out, 36)
    assert (out / "results.jsonl").read_bytes().startswith(kept)
    assert capsys.readouterr().out == (out / "results.jsonl").read_text()


@pytest.mark.parametrize(("step", "after"), [("write_bytes", 2), ("rename", 2), ("write_text", 2)])
def test_a_full_disk_is_a_sentence_and_loses_nothing(step, after, tmp_path, frames, capsys, monkeypatch):
    video, out, calls, real = write_video(tmp_path / "v.mkv", frames[:4]), tmp_path / "out", [], getattr(Path, step)

    def filling(*arguments, **options):
        calls.append(None)
        if len(calls) == after + 1:
            raise OSError(errno.ENOSPC, "No space left on device")
        return real(*arguments, **options)

    monkeypatch.setattr(Path, step, filling)
    assert caption(video, "--out", out) == 1
    assert f"lesioncap: Cannot write to {out}: the disk is full." in capsys.readouterr().err
    assert caption(video, "--out", out) == 0
    assert_each_once(out, 4)


def test_other_settings_or_a_users_files_make_a_new_run_beside_them(tmp_path, frames):
    video = write_video(tmp_path / "v.mkv", frames[:6])
    (tmp_path / "results.csv").write_text("mine")
    assert caption(video, "--out", tmp_path, "--every", "4") == 0
    before = {path: path.read_bytes() for path in tmp_path.glob("*.*") if path.is_file()}
    assert caption(video, "--out", tmp_path, "--every", "0.2s", "--overlays", "2") == 0
    assert (
        all(path.read_bytes() == data for path, data in before.items()) and before[tmp_path / "results.csv"] == b"mine"
    )
    assert [r["frame"] for r in lines(tmp_path / "results-2.jsonl")] == [0, 4]
    assert [(r["time_s"], "overlay" in r) for r in lines(tmp_path / "results-3.jsonl")] == [
        *[(0, True), (0.2, False), (0.4, True)]
    ]
    (tmp_path / "v.overlay.png").unlink()  # so the first run is no longer whole
    assert caption(video, "--out", tmp_path, "--every", "4") == 0
    assert (tmp_path / "v.overlay.png").exists() and (tmp_path / "report-4.html").exists()


def test_two_runs_never_share_a_folder(tmp_path, frames, capsys):
    with FileLock(tmp_path / ".lesioncap/lock"):
        assert caption(write_dicom(tmp_path / "a", frames[:1]), "--out", tmp_path) == 1
    assert "Another run is writing" in capsys.readouterr().err


def test_a_name_is_never_a_formula(tmp_path, frames, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.fromarray(frames[0]).save('=1+1,"é";@x.png')
    shutil.copy('=1+1,"é";@x.png', "plain")
    assert caption(".", "--out", "+out") == 0
    first, second = rows(tmp_path / "+out/results.csv")
    assert (first["source"], second["source"]) == ("'=1+1,\"é\";'@x.png", "plain")
    assert first["overlay"].startswith("'+out") and first["grade"] == "3" and float(first["p_3"]) > 0.5


def test_options_reach_the_frames_and_bad_ones_write_nothing(tmp_path, frames, mini, monkeypatch, capsys):
    one, two = write_dicom(tmp_path / "1", frames[:1], PixelSpacing=[1, 1]), write_dicom(tmp_path / "2", frames[:2])
    for wrong in (["--beams", "99"], ["--mask", one], ["--finding", "a=1", "--finding", "a=2"]):
        assert caption(two, "--out", tmp_path / "out", *wrong) == 1
    assert not (tmp_path / "out").exists() and len(capsys.readouterr().err.splitlines()) == 3
    seen = []
    monkeypatch.setattr(mini, "check", lambda **_: None, raising=False)
    monkeypatch.setattr(mini, "caption_many", lambda given, drafts, **_: seen.extend((f, drafts) for f in given) or [])
    assert caption(one, "--mm-per-pixel", "0.02", "--mask", two, "--finding", "ulcer = yes", "--no-drafts") == 0
    ((frame, drafts),) = seen
    assert (frame.scales, frame.mask, drafts) == ((Scale((0.02, 0.02)),), two, False)
    assert frame.findings == {"ulceration": "yes"}


def test_a_long_run_keeps_a_few_numbers_a_frame_and_its_report_stays_small(tmp_path, monkeypatch):
    monkeypatch.setattr("lesioncap.app.reporting.html.data.MAX_PICTURES", 24)  # which both runs' episodes then fill
    video, peaks = write_video(tmp_path / "v.mkv", shades(3)), []
    for count in (10, 500, 2500):  # the first loads the libraries
        results = (graded(at, ("0-1", "2", "3", None)[at // 70 % 4], at / 10, str(video)) for at in range(count))
        tracemalloc.start()
        with Path(devnull).open("w") as nowhere, redirect_stdout(nowhere):
            record(video, results, tmp_path / str(count), "lux")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert (peaks[2] - peaks[1]) / 2000 < 600  # bytes a frame
    assert (tmp_path / "2500/report.html").stat().st_size < 1.1 * (tmp_path / "500/report.html").stat().st_size
