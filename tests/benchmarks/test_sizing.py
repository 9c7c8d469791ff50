import csv
import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from clinical import write_video
from hypothesis import given
from hypothesis import strategies as st
from lesioncap.app.cli.main import main
from lesioncap.benchmarks.sizing.arrivals import arrival_times
from lesioncap.engine.backends.onnxruntime import default_threads
from PIL import Image

BENCH = ["bench", "--device", "cpu", "--runs", "1"]


@pytest.fixture
def still(frames, tmp_path):
    Image.fromarray(frames[0]).save(tmp_path / "still.jpg")
    return str(tmp_path / "still.jpg")


def test_bundles_side_by_side_with_accuracy(mini_bundle, data, still, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "=float").symlink_to(mini_bundle.folder)
    options = ["--model", "lux-mini", "--model=./=float", "--threads", "1", "--batch", "3,1", "--batch", "3"]
    assert main([*BENCH, *options, "--data", str(data), "--frames", still, "--csv", "a.csv", "--plot", "a.png"]) == 0
    with (tmp_path / "a.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert [(row["precision"], row["batch"], row["frames"]) for row in rows] == [
        (precision, batch, batch) for precision in ("int8", "fp32") for batch in "13"
    ]
    for row in rows:
        assert float(row["frames_per_s"]) == pytest.approx(1000 * int(row["batch"]) / float(row["p50_ms"]), abs=0.2)
        assert float(row["quadratic_kappa"]) > 0.9 and int(row["peak_memory_mb"]) > 50 and row["captioned"] == "1.0"
    assert "quadratic_kappa" in capsys.readouterr().out and Image.open(tmp_path / "a.png").width > 500


def test_latency_against_arrival_rate_on_a_recording(frames, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("LESIONCAP_TOKEN", "the user's own server has one")
    video = write_video(tmp_path / "clip.mp4", [frames[0], np.zeros_like(frames[0])], codec="libx264", pixels="yuv420p")
    options = ["--threads", "1", "--rate", "4", "300", "--seconds", "0.5", "--tokens", "5", "--frames", str(video)]
    assert main([*BENCH, "--model", "lux-mini", *options, "--json"]) == 0
    alone, light, heavy = json.loads(capsys.readouterr().out)["rows"]
    assert (alone["batch"], alone["captioned"]) == (1, 0.5)
    assert (light["rate"], light["frames"], light["rejected"], light["captioned"]) == (4, 2, 0, 0.5)
    assert heavy["frames"] == 150 and heavy["p50_ms"] > 0


def test_an_int8_bundle_is_timed_alone_without_pytorch(mini, still):
    script = """
import sys
sys.modules.update(dict.fromkeys(["torch", "onnx", "psutil", "matplotlib"]))
from lesioncap.app.cli.main import main
sys.exit(main(sys.argv[1:]))
"""
    options = ["--model", str(mini.bundle.folder), "--image", still, "--threads", "1,2", "--json"]
    done = subprocess.run([sys.executable, "-P", "-c", script, *BENCH, *options], capture_output=True, check=True)
    assert [row["threads"] for row in json.loads(done.stdout)["rows"]] == [1, 2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--peers", "--batch", "2"], "one model on one thread count"),
        (["--csv", "still.jpg"], "still.jpg exists"),
        (["--plot", "nowhere/plot.png"], "in a folder that exists"),
        (["--plot", "plot.txt"], "ends in one of"),
        (["--frames", "missing.jpg"], "missing.jpg"),
        (["--frames", "black.png"], "captions none of these frames"),
        (["--model", "nothing"], "nothing is no bundle"),
    ],
)
def test_what_cannot_be_timed_is_refused(options, message, still, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.new("RGB", (200, 200)).save("black.png")
    assert main([*BENCH, "--model", "lux-mini", *options]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("option", ["--threads=1,,2", "--threads=0", "--batch=5000", "--rate=fast"])
def test_a_bad_list_is_refused(option, capsys):
    with pytest.raises(SystemExit):
        main(["bench", option])
    assert option.partition("=")[0] in capsys.readouterr().err.splitlines()[-1]


@given(st.floats(0.1, 500), st.floats(0.1, 30))
def test_arrivals_keep_their_rate(rate, seconds):
    times = arrival_times(rate, seconds)
    assert times == sorted(times) and 0 <= times[0] <= times[-1] <= len(times) / rate
    assert abs(len(times) - rate * seconds) <= 1


@pytest.mark.parametrize(
    ("command", "target"),
    [
        (["export", "lux-mini"], "lesioncap.app.cli.models.export"),
        (["calibrate", "lux-mini", "--data"], "lesioncap.calibration.calibrate.calibrate"),
        (["train", "plaquecap-base"], "lesioncap.training.recipes.reader.read_recipe"),
    ],
)
def test_the_commands_that_make_models_take_threads(command, target, data, tmp_path, monkeypatch):
    before, seen = (default_threads(), torch.get_num_threads()), []

    def look(*_, **__):
        seen.append((default_threads(), torch.get_num_threads()))
        raise KeyboardInterrupt

    monkeypatch.setattr(target, look)
    main([*command, *[str(data)] * ("--data" in command), "--out", str(tmp_path / "out"), "--threads", "11"])
    assert seen == [(11, 11)] and (default_threads(), torch.get_num_threads()) == before
