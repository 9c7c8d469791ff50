import json
import subprocess
import sys
from argparse import Namespace
from contextlib import ExitStack, chdir
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
from clinical import write_dicom, write_video
from distributed import Client, Security
from hosting import encoded, eventually, untimed
from lesioncap.app.batch import cluster, run
from lesioncap.app.batch.inputs import Input, find_inputs
from lesioncap.app.batch.task import DaskTask, ModelSpec, run_task
from lesioncap.app.batch.worker import Options, Unit
from lesioncap.app.cli.main import main
from lesioncap.engine import Captioner, InputError, LesioncapError
from lesioncap.engine.io.records import Contents
from lesioncap.engine.sampling import Every

COMMAND = ["caption", "Secretname", "gone.png", "--out", "out", "--overlays", "3", "--threads", "1", "--device", "cpu"]


def outputs(folder):
    """An overlay and a report may show a timing or a new UID, so they are compared by name."""
    records = [untimed(json.loads(line)) for line in (folder / "out/results.jsonl").read_text().splitlines()]
    names = sorted(str(path.relative_to(folder)) for path in folder.glob("out/**/[!.]*.*"))
    return records, names, (folder / "out/summary.json").read_text()


@pytest.fixture(scope="module")
def local(frames, tmp_path_factory):
    """An archive, with the outputs of a run on one machine beside it."""
    folder, small = tmp_path_factory.mktemp("local"), [frame[::2, ::2].copy() for frame in frames]
    write_dicom(folder / "Secretname/cine", small[:9], FrameTime=40)
    video = write_video(folder / "Secretname/v.mkv", small)
    (folder / "Secretname/cut.mkv").write_bytes(video.read_bytes()[: video.stat().st_size // 2])
    for index, frame in enumerate(small):
        (folder / f"Secretname/{index}.jpg").write_bytes(encoded(frame, "JPEG")[: 500 if index == 5 else None])
    with chdir(folder):
        assert main(COMMAND) == 1
    return folder


@pytest.fixture
def archive(local, tmp_path, monkeypatch):
    (tmp_path / "Secretname").symlink_to(local / "Secretname")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(cluster, "BATCH", 4)
    return tmp_path


@pytest.fixture(scope="module")
def dask(tmp_path_factory):
    """A scheduler and two workers as a user starts them, in another folder. Their logs must name no patient."""
    folder = tmp_path_factory.mktemp("dask")
    with ExitStack() as stack:
        log = stack.enter_context((folder / "log").open("w"))

        def start(role, *arguments):
            loopback = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
            command = [sys.executable, "-m", f"distributed.cli.dask_{role}", *loopback, *arguments]
            process = stack.enter_context(subprocess.Popen(command, cwd=folder, stdout=log, stderr=log))
            stack.callback(process.kill)
            return process

        start("scheduler", "--port", "0", "--scheduler-file", "s.json")
        eventually(lambda: (folder / "s.json").exists() and (folder / "s.json").read_text().endswith("}"))
        address = json.loads((folder / "s.json").read_text())["address"]
        workers = [start("worker", address, "--nthreads", "1", "--no-nanny", "--memory-limit", "0") for _ in range(2)]
        with Client(address, set_as_default=False) as client:
            client.wait_for_workers(2, timeout=60)
            yield address, workers
            story = client.run_on_scheduler(lambda dask_scheduler: str(list(dask_scheduler.transition_log)))
    assert "lesioncap-" in story and "Secretname" not in story + (folder / "log").read_text()


def at_frame(count, action, monkeypatch):
    """Acts as the run prints its frame of that number."""
    printed = []

    def as_text(result, reporter):
        printed.append(result)
        if len(printed) == count:
            action()

    monkeypatch.setattr(run, "as_text", as_text)


def test_a_worker_killed_halfway_loses_and_repeats_nothing(dask, archive, local, monkeypatch):
    address, workers = dask
    monkeypatch.setattr(cluster, "_AHEAD", 2)  # so that there is work left to lose
    at_frame(16, workers[0].kill, monkeypatch)
    assert main([*COMMAND, "--cluster", address]) == 1
    assert workers[0].wait(10) == -9 and outputs(archive) == outputs(local)
    statuses = [record["status"] for record in outputs(archive)[0]]
    assert statuses.count("error") == 3 and statuses.count("ok") > 32


def test_an_interrupted_local_run_continues_on_local_workers_that_keep_to_loopback(archive, local, monkeypatch):
    def interrupt():
        raise KeyboardInterrupt

    def look():
        processes = [psutil.Process(), *(p for p in psutil.Process().children() if p.pid not in others)]
        sockets.extend(c for process in processes for c in process.net_connections() if c.laddr not in earlier)

    sockets, others = [], {process.pid for process in psutil.Process().children()}
    earlier = {connection.laddr for connection in psutil.Process().net_connections()}  # such as another test's download
    at_frame(15, interrupt, monkeypatch)
    assert main(COMMAND) == 130
    at_frame(20, look, monkeypatch)
    assert main([*COMMAND, "--workers", "2"]) == 1
    assert outputs(archive) == outputs(local)
    assert len(sockets) > 6 and {end.ip for s in sockets for end in (s.laddr, s.raddr) if end} == {"127.0.0.1"}


def test_a_worker_with_another_model_or_other_files_is_an_error(dask, archive):
    args = Namespace(model="lux-mini", device="cpu", backend="auto")
    with Captioner.load(device="cpu", threads=1) as captioner:
        model = ModelSpec.of(args, captioner, 1)
    with Client(dask[0], set_as_default=False) as client:
        with pytest.raises(LesioncapError, match="Its lux-mini, or its release of lesioncap, differs"):
            cluster.Cluster(client, replace(model, identity=(model.identity[0], "0")), Options())
        task = DaskTask(model, [Unit(0, find_inputs([Path("Secretname/0.jpg")]).files[0])], Options())
        (archive / "Secretname").unlink()
        assert "It does not see" in client.submit(run_task, task, key="lesioncap-0").result().error
    with pytest.raises(InputError, match="a pipe or a device"):
        DaskTask(model, [Unit(0, Input(Path("/dev/null"), Contents(None)))], Options())


def test_listed_findings_and_a_mask_reach_the_workers(dask, tiny_dual, tiny_plaque, ivus_data, archive, frames, capsys):
    Path("listed").mkdir()
    Path("listed/a.jpg").write_bytes(encoded(frames[0], "JPEG"))
    Path("listed/labels.csv").write_text("file,mes,bleeding\na.jpg,2,yes\n")
    Path("ivus").symlink_to(ivus_data)
    masked = ["ivus/00000.png", "--mask", "ivus/00000-mask.png"]
    for bundle, arguments, field in ((tiny_dual, ["listed"], "findings"), (tiny_plaque, masked, "vessel")):
        command = ["caption", *arguments, "--model", str(bundle.folder), "--json", "--threads", "1", "--device", "cpu"]
        capsys.readouterr()
        assert main(command) == main([*command, "--cluster", dask[0]]) == 0
        here, there = (untimed(json.loads(line)) for line in capsys.readouterr().out.splitlines())
        assert here == there and here[field]


def test_a_bad_address_is_a_sentence_and_writes_nothing(archive, capsys):
    assert main([*COMMAND, "--cluster", "nonsense://127.0.0.1:0"]) == 1
    assert "No Dask scheduler answers" in capsys.readouterr().err and not (archive / "out").exists()
    assert main([*COMMAND, "--cluster", "tls://127.0.0.1:0"]) == 1
    assert "needs a CA file, a certificate and a key" in capsys.readouterr().err


def test_local_workers_take_only_this_runs_connections():
    with cluster._local(1) as local, Client(local, set_as_default=False) as client:
        addresses = [local.scheduler_address, *client.nthreads(), *(n.address for n in local.workers.values())]
        assert all(address.startswith("tls://127.0.0.1:") for address in addresses)
        stranger = Security.temporary()
        stranger.tls_ca_file = local.security.tls_ca_file  # so it is the scheduler that refuses
        with pytest.raises(OSError):
            Client(local.scheduler_address, security=stranger, timeout=1, set_as_default=False)


def test_tasks_join_stills_and_cut_recordings_by_the_frames_that_are_sampled():
    def cut(contents, start=0, count=1, **options):
        units = [Unit(number, Input(Path("a"), contents), start) for number in range(count)]
        return [[(unit.start, unit.stop) for unit in batch] for batch in cluster.batches(units, Options(**options))]

    assert [*map(len, cut(Contents("image"), count=130))] == [64, 64, 2]
    assert cut(Contents("dicom", 150), start=10) == [[(10, 74)], [(74, 138)], [(138, None)]]
    assert cut(Contents("dicom", 1000, 100), every=Every(seconds=1)) == [[(0, 640)], [(640, None)]]
    assert len(cut(Contents("video", 100_000))) == 8 and cut(Contents("video", 5), start=5) == [[(5, None)]]
