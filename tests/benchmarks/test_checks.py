import json
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from lesioncap.app.cli.extras import MODULES
from lesioncap.app.cli.main import main
from lesioncap.benchmarks.gpu.check import check_model
from lesioncap.benchmarks.gpu.stand_ins import stand_in
from lesioncap.benchmarks.latency import synthetic_work
from lesioncap.benchmarks.peers.t5 import write_t5
from lesioncap.engine.backends.selection import has_gpu
from lesioncap.engine.bundle.manifest import Bundle
from lesioncap.engine.frames import Frame, read_frame
from lesioncap.models.backend import TorchBackend
from lesioncap.models.layers.t5 import Decoder
from lesioncap.training.recipes.reader import read_recipe
from lesioncap.training.synthetic import synthetic_frame


def test_bench_reports_both_contenders(capsys):
    assert main(["bench", "--model", "lux-mini", "--device", "cpu", "--runs", "1", "--tokens", "5", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["speedup"] == pytest.approx(
        report["eager_pytorch"]["median_ms"] / report["engine"]["median_ms"], abs=0.01
    )
    assert report["peak_memory_mb"] > 0


def test_the_checks_verdicts(recipe_file, tmp_path, monkeypatch):
    """The verdict's logic, with CPU back ends standing in. It shows nothing about a GPU."""
    for name in ("gpu.check._RUNS", "gpu.check._PEER_RUNS", "gpu.timing._BATCH", "gpu.timing._STAGE_REPEATS"):
        monkeypatch.setattr(f"lesioncap.benchmarks.{name}", 1)
    monkeypatch.setattr("lesioncap.benchmarks.latency._SETTLE", 0)
    work = synthetic_work("lux", tmp_path)
    frames = [Frame(read_frame(work.image)), synthetic_frame("lux", 1, 3)]
    model, bundle = stand_in("tiny", read_recipe(str(recipe_file)).model, frames, tmp_path / "bundle", "cpu", False)

    def check(backends, peers, budget):
        return check_model(model, bundle, backends, peers, frames, work, budget)

    good = {"pytorch": lambda: (bundle, TorchBackend(model))}
    report = check(good, {"eager": TorchBackend}, 1e6)
    found = report["backends"]["pytorch, stage"]
    assert report["passed"], report
    assert set(found) >= {"golden_cases", "a_b_a", "stage_parity", "speedup_over", "own_ms", "token_ms"}
    assert 15 < found["own_tokens"] < 48, "the caption ends by itself"
    assert not check(good, {}, 0)["passed"]
    assert not check({}, {}, 1e6)["passed"]
    report = check(good | {"broken": lambda: Bundle.open(tmp_path)}, {}, 1e6)
    assert (report["passed"], report["within_budget"]) == (False, True)
    assert "not a bundle" in report["backends"]["broken"]["error"]


def test_the_check_reads_its_recipes_with_the_export_extra_alone(tmp_path):
    absent = {module for modules in MODULES.values() for module in modules} - set(MODULES["export"])
    script = f"""
import sys
sys.modules.update(dict.fromkeys({sorted(absent)}))
from lesioncap.benchmarks.gpu import check
print(*(check.read_recipe(name).model.family for name in check.MODELS))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=tmp_path)
    assert done.stdout.split() == ["lux", "dual", "plaquecap"], done.stderr


@pytest.mark.skipif(has_gpu(), reason="is about a machine with no GPU")
def test_the_check_refuses_to_run_on_a_cpu(capsys):
    assert main(["bench", "--gpu-check"]) == 1
    assert "CUDA" in capsys.readouterr().err


@pytest.mark.skipif(not has_gpu(), reason="needs a GPU")
def test_the_check_passes_on_this_gpu():
    assert main(["bench", "--gpu-check", "--budget", "1000"]) == 0


def test_the_full_benchmark_reports_every_workload_and_draws_it(data, tmp_path, capsys, monkeypatch):
    for name, value in {"workloads._VIDEO_FRAMES": 3, "workloads._COLD_RUNS": 1, "latency._SETTLE": 0}.items():
        monkeypatch.setattr(f"lesioncap.benchmarks.{name}", value)
    options = ["--runs", "2", "--tokens", "12", "--data", str(data), "--plot", str(tmp_path / "plot.png")]
    assert main(["bench", "--model", "lux-mini", "--device", "cpu", "--full", "--json", *options]) == 0
    report = json.loads(capsys.readouterr().out)
    assert set(report["stages_ms"]) == {"encoder", "graph", "memory", "step", "host"}
    assert 0.3 < report["own_captions"]["acceptance"] <= 1 and report["accuracy"]["quadratic_kappa"] > 0.9
    assert set(report["frames_per_s"]) == {"1", "4", "16"} and report["video_1080p_frames_per_s"] > 0
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_the_peers_get_our_decoders_weights(t5_small, tmp_path):
    from transformers import T5ForConditionalGeneration

    ours = SimpleNamespace(config=SimpleNamespace(decoder=t5_small), decoder=Decoder(t5_small, graph=False).eval())
    write_t5(ours, tmp_path)
    memory, tokens = 0.2 * torch.randn(1, 7, 512), torch.tensor([[0, 5, 9, 70]])
    with torch.no_grad():
        wanted = ours.decoder.teacher_forced(tokens, ours.decoder.cross_attention_kv(memory), torch.zeros(1, 1, 1, 7))[
            0
        ]
        theirs = T5ForConditionalGeneration.from_pretrained(tmp_path).eval()
        torch.testing.assert_close(
            theirs(encoder_outputs=(memory,), decoder_input_ids=tokens).logits, wanted, atol=1e-3, rtol=0
        )
