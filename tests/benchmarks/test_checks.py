import json

import pytest
from lesioncap.app.cli import main
from lesioncap.benchmarks.gpu_check import check_family, random_bundle
from lesioncap.engine import Captioner
from lesioncap.engine.devices import has_gpu
from lesioncap.models.backend import TorchBackend
from lesioncap.training.recipe import read_recipe


def test_bench_reports_both_contenders(capsys):
    assert main(["bench", "--model", "lux-mini", "--device", "cpu", "--runs", "1", "--tokens", "5", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["speedup"] == pytest.approx(
        report["eager_pytorch"]["median_ms"] / report["engine"]["median_ms"], abs=0.01
    )
    assert report["peak_memory_mb"] > 0


def test_the_checks_verdicts(recipe_file, tmp_path, monkeypatch):
    """The verdict's logic, with CPU back ends standing in. It shows nothing about a GPU."""
    monkeypatch.setattr("lesioncap.benchmarks.gpu_check._GRAPH_REPEATS", 2)
    monkeypatch.setattr("lesioncap.benchmarks.latency._SETTLE", 0)
    model, bundle = random_bundle(read_recipe(str(recipe_file)).model, tmp_path / "bundle")
    good = {"onnxruntime": lambda: Captioner.load(bundle.folder, "cpu")}
    report = check_family(model, bundle, good, {"eager": lambda: Captioner(bundle, TorchBackend(model))}, 1e6)
    assert report["passed"], report
    assert set(report["backends"]["onnxruntime"]) >= {"golden_cases", "a_b_a", "stage_parity", "speedup_over"}
    assert not check_family(model, bundle, good, {}, 0)["passed"]
    assert not check_family(model, bundle, {}, {}, 1e6)["passed"]
    report = check_family(model, bundle, good | {"broken": lambda: Captioner.load(tmp_path)}, {}, 1e6)
    assert (report["passed"], report["within_budget"]) == (False, True)
    assert "not a bundle" in report["backends"]["broken"]["error"]


@pytest.mark.skipif(has_gpu(), reason="is about a machine with no GPU")
def test_the_check_refuses_to_run_on_a_cpu(capsys):
    assert main(["bench", "--gpu-check"]) == 1
    assert "CUDA" in capsys.readouterr().err


@pytest.mark.skipif(not has_gpu(), reason="needs a GPU")
def test_the_check_passes_on_this_card():
    assert main(["bench", "--gpu-check", "--budget", "1000"]) == 0
