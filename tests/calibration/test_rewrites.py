"""The int8 form's rewrites, each against what it stands in for."""

import json

import msgspec
import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from lesioncap.app.cli.main import main
from lesioncap.calibration.quantization.attention import COEFFICIENTS
from lesioncap.calibration.quantization.config import QuantizationConfig
from lesioncap.calibration.quantization.quantize import open_pipeline, quantized_parts, record_golden, write_int8
from lesioncap.calibration.quantization.ranges import measure_ranges
from lesioncap.calibration.quantization.weights import Convolution
from lesioncap.engine.backends.onnxruntime import open_session, saturates
from lesioncap.engine.bundle.manifest import CALIBRATION
from lesioncap.engine.decoding.search import DecodingParams
from lesioncap.engine.families.colitis.preprocessing import prepare
from lesioncap.export.bundle import export_bundle
from lesioncap.models.checkpoint import Header
from lesioncap.models.colitis.lux import Lux
from lesioncap.training.recipes.reader import read_recipe
from lesioncap.training.text.tokenizer import make_tokenizer


@given(st.integers(0, 2**16), st.integers(1, 9), st.sampled_from([1, 3, 7]), st.floats(-2, 2))
def test_no_two_neighbouring_codes_can_overflow_16_bits(seed, channels, kernel, mean):
    weight = np.random.default_rng(seed).normal(mean, 1, (5, channels, kernel, kernel)).astype(np.float32)
    convolution = Convolution(weight, np.zeros(5, np.float32), np.zeros(channels, np.float32))
    codes, scale, _ = convolution.quantized(convolution.unsaturating_scale())
    rows = codes.transpose(0, 2, 3, 1).reshape(5, -1).astype(int)
    assert np.abs(rows[:, 0:-1:2] + rows[:, 1::2]).max(initial=0) * 255 < 2**15
    assert (np.abs(codes * scale[:, None, None, None] - weight) <= scale[:, None, None, None]).all()
    assert (scale <= np.abs(weight).max((1, 2, 3)) / 62).all()


@pytest.mark.skipif(not saturates(), reason="no product saturates on this processor")
def test_signed_products_equal_the_unsigned_ones(mini_bundle, tmp_path):
    config = msgspec.structs.replace(QuantizationConfig.read(mini_bundle.path(CALIBRATION)), float_parts=())
    bundle = write_int8(mini_bundle, config, tmp_path)
    assert not bundle.manifest.int8_may_saturate
    side, cells = bundle.manifest.preprocessing.size, bundle.manifest.preprocessing.grid**2
    blocks = np.random.default_rng(0).choice(np.uint8([0, 255]), (1, side // 8, side // 8, 3))
    feed = {"image": blocks.repeat(8, 1).repeat(8, 2), "field": np.ones((1, cells), np.float32)}
    signed, unsigned = (
        open_session(bundle.path("encoder.onnx"), 1, may_saturate=may).run(["visual"], feed)[0] for may in (False, True)
    )
    assert np.array_equal(signed, unsigned)


def test_the_findings_offsets_reach_their_lesion_maps(mini_bundle, frames, tmp_path):
    config = QuantizationConfig.read(mini_bundle.path(CALIBRATION))
    config = msgspec.structs.replace(config, finding_offsets=(-100.0,) * 8)
    pipeline = open_pipeline(write_int8(mini_bundle, config, tmp_path))
    pipeline.encode([pipeline.probe(frames[0])], range(1))  # a severe frame
    logits, maps = pipeline.frames.read_many(("finding_logits", "lesion_maps"), range(1))
    assert logits.max() < -50 and not maps.any()


@pytest.fixture(scope="module")
def low_rank(recipe_file, frames, tmp_path_factory):
    """A random model with a fusion of rank 3 and a large vocabulary: its bundle, its ranges and some inputs."""
    config = read_recipe(str(recipe_file)).model
    decoder = msgspec.structs.replace(config.decoder, vocabulary=8192)
    config = msgspec.structs.replace(config, fusion_rank=3, findings=("erythema",), decoder=decoder)
    model = Lux(config, make_tokenizer(config.decoder, [])).finalize()
    bundle = export_bundle(model, Header("low-rank", config), tmp_path_factory.mktemp("rank") / "float", frames[:1])
    views = [prepare(frame, config.preprocessing) for frame in frames[:3]]
    return bundle, measure_ranges(bundle, [view.tensors() for view in views]), views


def last_logits(bundle, views):
    pipeline = open_pipeline(bundle)
    pipeline.infer(views, DecodingParams(12, 12), check_suitability=False)
    return pipeline.decoder().space.read("logits", range(len(views)))[:, 0]


def test_attention_through_a_basis_is_exact(low_rank, tmp_path):
    source, config, views = low_rank
    parts = tuple(quantized_parts(source, source.manifest.stages))
    bundle = write_int8(source, msgspec.structs.replace(config, float_parts=parts), tmp_path)
    step = bundle.manifest.stages["step"].inputs
    assert step[COEFFICIENTS].shape[1:] == (4 + 9, 16 + 9) and step["memory_v0"].shape[2] == 4 + 9
    assert np.abs(last_logits(bundle, views) - last_logits(source, views)).max() < 5e-3  # the embedding is fp16


def test_a_bundle_that_attends_through_a_basis_is_timed_beside_pytorch(low_rank, tmp_path, capsys):
    source, config, _ = low_rank
    record_golden(write_int8(source, config, tmp_path))
    options = ["--peer", str(source.folder), "--runs", "1", "--tokens", "10", "--json"]
    assert main(["bench", "--model", str(tmp_path), *options]) == 0
    assert json.loads(capsys.readouterr().out)["precisions"] == {"engine": "int8", "eager_pytorch": "fp32"}


def test_a_large_output_layers_best_logits_are_exact(low_rank, tmp_path):
    source, config, views = low_rank
    parts = tuple(part for part in quantized_parts(source, source.manifest.stages) if part != "decoder")
    bundle = write_int8(source, msgspec.structs.replace(config, float_parts=parts), tmp_path)
    wanted = last_logits(source, views)
    errors, best = np.abs(last_logits(bundle, views) - wanted), np.argsort(-wanted)[:, :4]
    assert np.take_along_axis(errors, best, 1).max() < 5e-3 < np.median(errors)
    stored = onnx.load(bundle.path("step.onnx"), load_external_data=False).graph.initializer
    assert [list(tensor.dims) for tensor in stored].count([8192, 32]) == 1  # the embedding serves both
