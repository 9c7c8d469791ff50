"""One frame's failure is its own, and the runtime fits the process and the machine that it finds itself in."""

import subprocess
import sys

import pytest
from lesioncap.engine import Captioner, ModelError, machine
from lesioncap.engine.backends.onnxruntime import default_threads


@pytest.mark.parametrize("stage", ["prepare", "encode", "graded", "describe"])
def test_a_frame_that_fails_in_any_stage_costs_no_other(stage, mini, frames, monkeypatch):
    pipeline, expected = mini.pipeline, [mini.caption(frame).caption for frame in frames[:4]]
    bad, real = pipeline.probe(frames[2]).image, getattr(pipeline, stage)

    def failing(first, *others, **options):
        image = {
            "prepare": lambda: real(first).image,
            "encode": lambda: first[0].image,
            "graded": lambda: pipeline.frames.read("image", first)[0],
            "describe": lambda: first.image,
        }[stage]()
        if (image == bad).all():
            raise KeyError("its own")
        return real(first, *others, **options)

    monkeypatch.setattr(pipeline, stage, failing)
    results = list(mini.caption_many(frames[:4]))
    assert [result.caption for result in results] == [*expected[:2], None, expected[3]]
    assert results[2].status == "error"


def test_a_model_that_fails_on_every_frame_raises(mini, frames, monkeypatch):
    monkeypatch.setattr(mini.pipeline, "encode", lambda *_: 1 / 0)
    with pytest.raises(ModelError, match="The model failed"):
        list(mini.caption_many(frames[:3]))


FORK = """
import asyncio, os, sys
from lesioncap.engine import Captioner
from lesioncap.training.colitis.phantom import draw_phantom
frame, captioner = draw_phantom(1, 3).frame, Captioner.load(device="cpu", threads=2)
caption = asyncio.run(captioner.caption_async(frame)).caption
for use in (True, False):
    if not (child := os.fork()):
        assert not use or asyncio.run(captioner.caption_async(frame)).caption == caption
        captioner.close()
        sys.exit(0)
    assert os.waitpid(child, 0)[1] == 0
assert captioner.caption(frame).caption == caption
"""


def test_a_forked_child_captions_and_exits():
    done = subprocess.run(["timeout", "120", sys.executable, "-c", FORK], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("own", "files", "cores"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, 1),
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "300000 100000"}, 3),
        ("0::/", {"cpu.max": "max 100000"}, 8),
        (
            "2:cpu,cpuacct:/docker/1",
            {"cpu,cpuacct/cpu.cfs_quota_us": "200000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            2,
        ),
        ("2:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
    ],
)
def test_threads_keep_to_a_cpu_quota(own, files, cores, tmp_path, monkeypatch):
    for name, text in {"own": own, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(machine, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(machine, "_CGROUPS", tmp_path)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64), raising=False)
    assert default_threads() == cores


def test_the_default_model_is_never_ambiguous(mini_bundle, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "lux-mini").symlink_to(mini_bundle.folder)
    with pytest.raises(ModelError, match="names both"):
        Captioner.load("lux-mini")
    assert Captioner.load(device="cpu").bundle.folder.parent == mini_bundle.folder.parent
