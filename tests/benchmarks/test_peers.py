"""The peers must compute what we do, or their times mean nothing."""

import sys
from importlib.util import find_spec

import numpy as np
import pytest
import torch
from lesioncap.benchmarks.peers.compare import Comparison
from lesioncap.benchmarks.peers.openvino import encoder_times
from lesioncap.engine import Frame
from lesioncap.engine.bundle.manifest import Decoding
from lesioncap.models.config import LanguageConfig
from lesioncap.models.layers.language import LanguageModel


def needs(module):
    return pytest.mark.skipif(not find_spec(module), reason="needs the `peers` extra")


def test_a_decoder_is_also_timed_at_the_peers_bits(mini_float, mini_bundle, mini_model, frames, tmp_path, monkeypatch):
    monkeypatch.setattr("lesioncap.benchmarks.latency._SETTLE", 0)
    comparison = Comparison(mini_float, None, mini_model[0], mini_bundle, Frame(frames[0]), 12, 1, 1, tmp_path)
    report = comparison.decoder()
    assert report["weight_bits"] == {"engine": 32, "engine_int8": 8}
    assert report["beams_4_ms"].keys() == {"engine", "engine_int8"} and "ctranslate2" in report["skipped"]


@needs("openvino")
def test_openvino_runs_our_encoder_without_its_telemetry(mini, mini_bundle, frames, tmp_path):
    errors = encoder_times(mini, mini_bundle, Frame(frames[0]), 1, 1, tmp_path)["relative_error"]
    assert errors["openvino_fp32"] < 1e-3 and 0 < errors["openvino_int8"] < 0.2 and 0 < errors["engine_int8"] < 0.2
    assert sys.modules["openvino.tools.ovc.telemetry_utils"].tm.__name__.endswith("telemetry_stub")


@needs("llama_cpp")
@pytest.mark.parametrize("tied", [True, False])
def test_llama_cpp_gives_our_decoders_logits(tied, tmp_path):
    from lesioncap.benchmarks.peers.llama import LlamaCpp

    config = LanguageConfig(None, vocabulary=96, width=128, heads=4, key_heads=2, layers=2, feed_forward=64, tied=tied)
    decoder, soft, tokens = LanguageModel(config, 16).eval(), 0.1 * torch.randn(1, 5, 128), [7, 3, 90]
    with torch.no_grad():
        for layer in decoder.layers:
            layer.qkv.weight *= 3  # so that attention depends on the positions
        wanted = decoder.teacher_forced(soft, torch.tensor([tokens]))[0].numpy()
    with LlamaCpp(decoder, Decoding(8), 1, tmp_path) as peer:
        peer.prefill(soft[0].numpy())
        found = np.array([peer.next_logits(token).copy() for token in tokens])
    assert np.linalg.norm(found - wanted) < 0.08 * np.linalg.norm(wanted)
