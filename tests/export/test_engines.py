import json
import shutil

import msgspec
import numpy as np
import onnx
import pytest
from gpu_models import with_calibration
from lesioncap.app.cli.main import main
from lesioncap.calibration.quantization.config import QuantizationConfig
from lesioncap.calibration.quantization.symmetric import write_symmetric_encoder
from lesioncap.engine import Captioner, DeviceError, ModelError
from lesioncap.engine.backends.cuda.engines import Engines, Target, engine_folder, import_runtime, installed_runtimes
from lesioncap.engine.backends.onnxruntime import open_session
from lesioncap.engine.backends.selection import has_gpu
from lesioncap.engine.bundle.manifest import CALIBRATION, Bundle, seal
from lesioncap.engine.families.colitis.preprocessing import prepare
from lesioncap.export.engines import build_engines
from lesioncap.export.rewrite import for_tensorrt
from lesioncap.export.tensorrt import StageBuilder

cross_build = pytest.mark.skipif(
    has_gpu() or "tensorrt_rtx" not in installed_runtimes(), reason="needs tensorrt-rtx, and a machine with no GPU"
)


@pytest.fixture(scope="module")
def calibrated(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("calibrated") / "fp32"
    assert main(["calibrate", "lux-mini", "--data", str(data), "--keep-float", "--out", str(folder)]) == 0
    return Bundle.open(folder)


@pytest.fixture(scope="module")
def calibrated_fp16(calibrated, mini_fp16):
    """What exporting the calibrated bundle gives, without the wait for a second export."""
    folder = shutil.copytree(mini_fp16.folder, calibrated.folder.with_name("fp16"))
    for path in calibrated.calibration_files():
        shutil.copyfile(path, folder / path.name)
    return seal(folder, mini_fp16.manifest)


def with_symmetric(bundle, folder, **changes):
    """A copy of a calibrated bundle, with another outcome of the accuracy gate."""
    shutil.copytree(bundle.folder, folder)
    config = QuantizationConfig.read(bundle.path(CALIBRATION))
    symmetric = msgspec.structs.replace(config.symmetric, **changes)
    msgspec.structs.replace(config, symmetric=symmetric).write(folder / CALIBRATION)
    return seal(folder, bundle.manifest)


@cross_build
@pytest.mark.parametrize("precision", ["fp16", "int8"])
@pytest.mark.parametrize(("gpu", "architecture"), [("t4", "sm75"), ("A100", "sm80"), ("8.9", "sm89")])
def test_every_stage_builds_with_no_gpu(calibrated_fp16, tmp_path, capsys, gpu, architecture, precision):
    out = tmp_path / "moteurs prêts"
    assert main(["build", str(calibrated_fp16.folder), "--gpu", gpu, "--precision", precision, "--out", str(out)]) == 0
    assert "tensorrt-rtx engines, which tensorrt cannot load" in capsys.readouterr().out
    bundle = Bundle.open(out)
    engines = Engines.read(bundle)
    assert (engines.target.gpu, engines.precision) == (architecture, precision)
    assert engines.stages == {"encoder": precision, "graph": "fp16", "memory": "fp16", "step": "fp16", "pick": "none"}
    sizes = {stage: bundle.path(f"{stage}.engine").stat().st_size for stage in bundle.manifest.stages}
    assert min(sizes.values()) > 1000 and sizes["encoder"] > 5e6  # the weights are inside
    assert sizes["step"] < 6e6  # and still fp16 behind their casts: in fp32 they would take 10 MB


@cross_build
def test_info_describes_a_built_bundle(calibrated_fp16, tmp_path, capsys):
    out = str(build_engines(calibrated_fp16, "t4", tmp_path / "built", beams=[2]).bundle.folder)
    assert main(["info", out]) == 0
    assert "  beams: 1, 2\n" in capsys.readouterr().out
    assert main(["info", out, "--json"]) == 0
    summary = json.loads(capsys.readouterr().out)
    assert summary["engines"]["target"]["gpu"] == "sm75" and summary["tensorrt_int8"]["passed"]


@cross_build
def test_int8_is_refused_unless_it_passed_the_accuracy_gate(calibrated, mini_fp16, tmp_path, capsys):
    failed = with_symmetric(calibrated, tmp_path / "failed", passed=False, agreement=0.96, expected_agreement=0.953)
    unmeasured = with_calibration(mini_fp16, tmp_path / "unmeasured", None)
    for bundle, reason in ((unmeasured, "has not been measured"), (failed, "95.3% of frames, where 97% is required")):
        assert main(["build", str(bundle.folder), "--gpu", "t4", "--precision", "int8"]) == 1
        assert reason in capsys.readouterr().err
    with pytest.raises(ModelError, match="calibrate --keep-float"):
        build_engines(unmeasured, "t4", tmp_path / "out", quantize=write_symmetric_encoder)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("stage", ["encoder", "graph", "memory", "step"])
def test_tensorrt_gets_every_matmul_between_casts(mini_fp16, stage):
    model = for_tensorrt(mini_fp16.path(f"{stage}.onnx"), {})
    casts = [node for node in model.graph.node if node.op_type == "Cast"]
    widened = {node.output[0] for node in casts if node.attribute[0].i == onnx.TensorProto.FLOAT}
    restored = {node.input[0] for node in casts if node.attribute[0].i == onnx.TensorProto.FLOAT16}
    matmuls = [node for node in model.graph.node if node.op_type in ("MatMul", "Gemm")]
    assert matmuls and all(set(node.input) <= widened and node.output[0] in restored for node in matmuls)
    stored = onnx.load(mini_fp16.path(f"{stage}.onnx"), load_external_data=False).graph
    assert [(v.name, v.type) for v in model.graph.output] == [(v.name, v.type) for v in stored.output]
    onnx.shape_inference.infer_shapes(model, check_type=True)


def test_the_casts_keep_the_answers(mini_fp16, tmp_path):
    folder = shutil.copytree(mini_fp16.folder, tmp_path / "cast")
    for stage in mini_fp16.manifest.stages.values():
        (folder / stage.file).write_bytes(for_tensorrt(mini_fp16.path(stage.file), {}).SerializeToString())
    assert Captioner.load(seal(folder, mini_fp16.manifest).folder, "cpu").verify() == 2


@cross_build
def test_a_broadcast_stack_of_matrices_builds_for_turing_and_keeps_its_values(tmp_path):
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 21]>
        g (float16[batch, 2, 3, 5, 16] x) => (float16[batch, 2, 3, 5, 4] y) { y = MatMul(x, w) }""")
    rng = np.random.default_rng(0)
    x, w = (rng.integers(-3, 4, shape).astype(np.float16) for shape in ((2, 2, 3, 5, 16), (3, 16, 4)))
    model.graph.initializer.append(onnx.numpy_helper.from_array(w, "w"))
    onnx.save(model, tmp_path / "stored.onnx")
    onnx.save(for_tensorrt(tmp_path / "stored.onnx", {}), tmp_path / "rewritten.onnx")
    assert np.array_equal(open_session(tmp_path / "rewritten.onnx").run(None, {"x": x})[0], x @ w)
    builder = StageBuilder(import_runtime("tensorrt_rtx"), 75, None)
    assert builder.build(tmp_path / "stored.onnx", {}, tmp_path / "engine") == "fp16"


@cross_build
def test_a_matmul_that_would_accumulate_in_fp16_is_refused(mini_fp16, tmp_path, monkeypatch):
    monkeypatch.setattr("lesioncap.export.rewrite.accumulate_in_fp32", lambda graph: None)
    with pytest.raises(ModelError, match="would accumulate in fp16"):
        build_engines(mini_fp16, "t4", tmp_path / "out")


@cross_build
def test_an_fp32_bundle_is_converted_built_once_and_rebuilt_if_damaged(mini_bundle):
    first = build_engines(mini_bundle, "t4", beams=[4])
    assert (first.cached, first.verified, first.bundle.manifest.precision) == (False, False, "fp16")
    assert first.bundle.path("step-4.engine").exists()
    assert build_engines(mini_bundle, "t4").cached
    with pytest.raises(DeviceError):
        Captioner.load(first.bundle.folder, "cuda")
    first.bundle.path("step.engine").write_bytes(b"cut short")
    assert not build_engines(mini_bundle, "t4").cached


@cross_build
def test_fp32_graphs_labelled_fp16_are_refused(bundle_copy, tmp_path):
    liar = seal(bundle_copy, msgspec.structs.replace(Bundle.open(bundle_copy).manifest, precision="fp16"))
    with pytest.raises(ModelError, match=r"fp16 was asked for.*fp32"):
        build_engines(liar, "a100", tmp_path / "out")
    assert not (tmp_path / "out").exists()


@cross_build
def test_what_cannot_be_built_says_why(mini_int8, mini_bundle):
    with pytest.raises(ModelError, match="CPU-only int8 bundle; use the float bundle"):
        build_engines(mini_int8, "t4")
    with pytest.raises(DeviceError, match="--gpu t4 or --gpu a100"):
        build_engines(mini_bundle)


def test_the_cache_key_covers_all_that_an_engine_depends_on(mini_bundle, mini_fp16, bundle_copy):
    target = Target("tensorrt", "11.4", "Tesla T4")
    assert engine_folder(Bundle.open(bundle_copy), target, "fp16") == engine_folder(mini_bundle, target, "fp16")
    shutil.copyfile(mini_fp16.path("weights.safetensors"), bundle_copy / "weights.safetensors")
    retrained = seal(bundle_copy, mini_bundle.manifest)
    shorter = msgspec.structs.replace(mini_bundle.manifest, decoding=type(mini_bundle.manifest.decoding)(48))
    changes = [{"runtime": "tensorrt_rtx"}, {"version": "11.5"}, {"gpu": "NVIDIA A100"}]
    folders = [
        *(engine_folder(b, target, "fp16") for b in (mini_bundle, retrained, Bundle(bundle_copy, shorter))),
        *(engine_folder(mini_bundle, msgspec.structs.replace(target, **change), "fp16") for change in changes),
        engine_folder(mini_bundle, target, "int8"),
    ]
    assert len(set(folders)) == 7


def test_the_symmetric_form_has_no_zero_points_and_follows_fp32(calibrated, mini_bundle, frames, tmp_path):
    write_symmetric_encoder(with_symmetric(calibrated, tmp_path / "all", float_parts=()), tmp_path / "encoder.onnx")
    graph = onnx.load(tmp_path / "encoder.onnx").graph
    tensors = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    zeros = [tensors[node.input[2]] for node in graph.node if node.op_type == "QuantizeLinear"]
    assert len(zeros) > 18 and all(zero.dtype == np.int8 and not zero.any() for zero in zeros)
    views = [prepare(frame, mini_bundle.manifest.preprocessing) for frame in frames[:3]]
    feed = {"image": np.stack([v.image for v in views]), "field": np.stack([v.field.ravel() for v in views])}
    ours, theirs = (open_session(f / "encoder.onnx").run(["heat"], feed)[0] for f in (tmp_path, mini_bundle.folder))
    assert 0 < np.abs(ours - theirs).mean() < 0.03


def test_the_symmetric_form_is_written_as_it_was_measured(calibrated, frames, tmp_path):
    outcome = QuantizationConfig.read(calibrated.path(CALIBRATION)).symmetric
    assert outcome.passed and outcome.frames == 24 and min(outcome.agreement, outcome.expected_agreement) >= 0.97
    view = prepare(frames[0], calibrated.manifest.preprocessing)
    feed, logits = {"image": view.image[None], "field": view.field.reshape(1, -1)}, []
    block = "encoder.backbone.stages.1.1"
    for name, offsets in (("plain", (0, 0, 0)), ("shifted", (1, 0, -2))):
        file = tmp_path / f"{name}.onnx"
        bundle = with_symmetric(calibrated, tmp_path / name, float_parts=(block,), logit_offsets=offsets)
        write_symmetric_encoder(bundle, file)
        logits.append(open_session(file).run(["grade_logits"], feed)[0][0])
    assert logits[1] - logits[0] == pytest.approx([1, 0, -2], abs=1e-5)
    convolutions = [node for node in onnx.load(file).graph.node if node.op_type == "Conv" and "stages" in node.name]
    in_float = [node.name for node in convolutions if not node.input[1].endswith(":DQ")]
    assert len(in_float) == 2 and all(name.startswith(block) for name in in_float)
