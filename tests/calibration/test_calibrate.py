import platform
import shutil
import subprocess
import sys
from dataclasses import replace

import msgspec
import numpy as np
import onnx
import pytest
import torch
from lesioncap.app.cli.main import main
from lesioncap.calibration import accuracy, calibrate
from lesioncap.calibration.families.registry import CALIBRATION_FAMILIES
from lesioncap.calibration.quantization.agreement import Match, Reference
from lesioncap.calibration.quantization.config import QuantizationConfig, QuantizedModules
from lesioncap.calibration.quantization.quantize import open_pipeline, quantized_parts, write_int8
from lesioncap.calibration.quantization.ranges import measure_ranges
from lesioncap.calibration.quantization.symmetric import symmetric_parts
from lesioncap.engine import Captioner, ModelError
from lesioncap.engine.bundle.manifest import CALIBRATION
from lesioncap.engine.families.colitis.preprocessing import prepare
from lesioncap.export.bundle import export_bundle
from lesioncap.models.checkpoint import Header
from lesioncap.models.colitis.lux import Lux
from lesioncap.training.recipes.reader import read_recipe
from lesioncap.training.text.tokenizer import make_tokenizer

QEMU = shutil.which("qemu-x86_64-static") or shutil.which("qemu-x86_64")


def operators(bundle, stage):
    return [node.op_type for node in onnx.load(bundle.path(f"{stage}.onnx"), load_external_data=False).graph.node]


def ranges_on(bundle, views):
    return measure_ranges(bundle, [view.tensors() for view in views])


def test_int8_is_int8_and_records_its_agreement(mini_int8):
    agreement = QuantizationConfig.read(mini_int8.path(CALIBRATION)).agreement
    assert agreement.grade >= 0.97 and agreement.next_token >= 0.99 and agreement.frames == 24
    assert operators(mini_int8, "step").count("MatMulNBits") == 2 * 6 + 1
    assert "QuantizeLinear" in operators(mini_int8, "encoder")
    # A scale taken from the input is safe only in `memory`, which is always run for one row.
    stages = set(mini_int8.manifest.stages) - {"memory"}
    assert not any("Dynamic" in op for stage in stages for op in operators(mini_int8, stage))


def test_a_sensitive_part_is_found_and_kept_in_float(mini_bundle, frames):
    """One block's ranges are far too wide, so int8 holds only with that block in float."""
    part, config = "encoder.backbone.stages.2.0", QuantizationConfig.read(mini_bundle.path(CALIBRATION))
    wide = {name: (-2000, 2000) for name in config.ranges if name.startswith(f"{part}.layer.1.")}
    config = QuantizationConfig(config.ranges | wide, config.means, config.peaks)
    reference = Reference.record(
        open_pipeline(mini_bundle), [prepare(f, mini_bundle.manifest.preprocessing) for f in frames]
    )
    settled = accuracy.fit_cpu_form(mini_bundle, config, reference, False)
    assert settled.float_parts[0] == part
    assert settled.agreement.grade == 1


def test_int8_that_never_holds_is_refused(mini_bundle):
    config = msgspec.structs.replace(QuantizationConfig.read(mini_bundle.path(CALIBRATION)), float_parts=())
    with pytest.raises(ModelError, match=r"keeps 50\.0% of fp32's next tokens, where 99% is required"):
        accuracy.pass_gate(
            mini_bundle, config, Reference([], []), ("step",), lambda *_: Match(0.5, 1), 0.99, "next tokens"
        )


def test_a_calibrated_float_bundle_becomes_int8_with_no_data(mini_bundle, mini_float, frames, tmp_path):
    calibrate.quantize_as_calibrated(mini_bundle, tmp_path / "int8")
    result = Captioner.load(tmp_path / "int8").caption(frames[0])
    assert (result.model["precision"], result.grade.label) == ("int8", mini_float.caption(frames[0]).grade.label)


def test_too_few_frames_write_nothing(data, tmp_path, capsys):
    assert main(["calibrate", "lux-mini", "--data", str(data), "--split", "test", "--out", str(tmp_path / "b")]) == 1
    assert "needs 20 or more frames" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(not QEMU or platform.machine() != "x86_64", reason="needs qemu-user to stand for an older CPU")
def test_int8_does_not_saturate_without_vnni(tmp_path):
    """255 x 127 twice over passes int16, where AVX2 alone adds such pairs."""
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 21]>
        g (uint8[1, 64, 4, 4] x) => (uint8[1, 16, 4, 4] y)
        <float one = {1}, float big = {16384}, uint8 u = {0}, int8 s = {0}> {
            y = QLinearConv(x, one, u, w, one, s, big, u)
        }""")
    model.graph.initializer.append(onnx.helper.make_tensor("w", onnx.TensorProto.INT8, [16, 64, 1, 1], [127] * 1024))
    onnx.save(model, tmp_path / "m.onnx")
    script = """
import numpy as np
from lesioncap.engine.backends import onnxruntime as ort
for claimed in (ort.saturates(), False):
    ort.saturates = lambda: claimed
    print(ort.open_session("m.onnx", 1).run(None, {"x": np.full((1, 64, 4, 4), 255, np.uint8)})[0].max())
"""
    done = subprocess.run(
        [QEMU, "-cpu", "Haswell", sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.stdout.split() == ["127", "64"], done.stderr  # right, and saturated without the guard


def test_a_bottleneck_backbone_with_lopsided_channels_survives_int8(recipe_file, frames, tmp_path):
    """The paper's kind of block, whose early sums are folded, with channels scaled up to 30 times apart."""
    config = read_recipe(str(recipe_file)).model
    backbone = msgspec.structs.replace(config.backbone, depths=(2, 2, 1, 1))
    model = Lux(msgspec.structs.replace(config, backbone=backbone), make_tokenizer(config.decoder, [])).finalize()
    for name, layer in model.encoder.backbone.named_modules():
        if name.endswith("convolution"):
            torch.nn.init.kaiming_normal_(layer.weight)
    first, second = (layer.convolution for layer in model.encoder.backbone.stages[0][0].layer[:2])
    first.weight[0] *= 30
    second.weight[:, 0] /= 30
    source = export_bundle(model, Header("bottleneck", model.config), tmp_path / "float", frames[:1])
    views = [prepare(frame, config.preprocessing) for frame in frames]
    (tmp_path / "int8").mkdir()
    # At 64 px the int8 stem's grey padding reaches every cell, and would hide what is tested here.
    quantization = msgspec.structs.replace(ranges_on(source, views), float_parts=("encoder.backbone.stem",))
    quantized = write_int8(source, quantization, tmp_path / "int8")
    assert operators(quantized, "encoder").count("Concat") == operators(source, "encoder").count("Concat") + 2

    def visual(bundle):
        pipeline = open_pipeline(bundle)
        pipeline.encode(views[:4], range(4))
        return pipeline.frames.read("visual", range(4))

    wanted = visual(source)
    assert 0 < np.abs(visual(quantized) - wanted).mean() < 0.04 * np.abs(wanted).mean()


def test_four_bit_weights_are_taken_only_where_they_keep_the_tokens(mini_bundle, frames, tmp_path, monkeypatch):
    views = [prepare(frame, mini_bundle.manifest.preprocessing) for frame in frames]
    config, reference = ranges_on(mini_bundle, views), Reference.record(open_pipeline(mini_bundle), views)
    int4 = accuracy.fit_cpu_form(mini_bundle, config, reference, True)
    assert int4.int4_step and int4.agreement.next_token == 1
    graph = onnx.load(write_int8(mini_bundle, int4, tmp_path).path("step.onnx")).graph
    assert {a.i for node in graph.node for a in node.attribute if a.name == "bits"} == {4}
    monkeypatch.setattr(accuracy, "MIN_INT4_AGREEMENT", 1.1)
    assert not accuracy.fit_cpu_form(mini_bundle, config, reference, True).int4_step


def test_the_stored_names_stay(mini_int8):
    stored = msgspec.json.decode(mini_int8.path(CALIBRATION).read_bytes())
    assert stored["narrow_step"] is False and stored["agreement"]["next_token"] >= 0.99
    assert isinstance(stored["float_parts"], list)


def test_parts_are_whole_layers_and_the_output_layer(mini_bundle):
    assert quantized_parts(mini_bundle, ["graph", "step"]) == ["decoder.layers.0", "decoder.layers.1", "decoder"]


@pytest.mark.parametrize(
    ("stage", "modules", "message"),
    [
        ("encoder", QuantizedModules(backbone="encoder.back"), "no Conv of `encoder.back` in a `encoder` stage"),
        ("step", QuantizedModules(matmuls=("decoder.blocks.*",)), r"no MatMul of `decoder\.blocks\.\*`"),
        ("stride", QuantizedModules(embedding="decoder.embedding"), "no Gather of .* in a `stride` stage"),
    ],
)
def test_a_module_that_the_graph_lacks_is_an_error(mini_bundle, tmp_path, monkeypatch, stage, modules, message):
    monkeypatch.setitem(CALIBRATION_FAMILIES, "lux", replace(CALIBRATION_FAMILIES["lux"], quantized={stage: modules}))
    with pytest.raises(ModelError, match=message):
        calibrate.quantize_as_calibrated(mini_bundle, tmp_path / "int8")
    assert not list(tmp_path.iterdir())


def test_only_the_modules_that_a_family_names_are_quantized(mini_bundle, tmp_path, monkeypatch):
    quantized = {"step": QuantizedModules(matmuls=("decoder.layers.1",))}
    monkeypatch.setitem(CALIBRATION_FAMILIES, "lux", replace(CALIBRATION_FAMILIES["lux"], quantized=quantized))
    bundle = write_int8(mini_bundle, QuantizationConfig({}, {}, {}), tmp_path)
    assert operators(bundle, "step").count("MatMulNBits") == 6
    assert "QuantizeLinear" not in operators(bundle, "encoder")


def test_the_symmetric_form_leaves_a_sensitive_block_in_float_or_fails(mini_bundle, frames):
    """Far too wide a range rounds a block's activations to zero."""
    config = QuantizationConfig.read(mini_bundle.path(CALIBRATION))
    views = [prepare(frame, mini_bundle.manifest.preprocessing) for frame in frames[:6]]
    reference = Reference.record(open_pipeline(mini_bundle), views)

    def fit(spoilt):
        wide = {name: (-2000, 2000) for name in config.ranges if name.startswith(spoilt)}
        return accuracy.fit_symmetric_form(
            mini_bundle, msgspec.structs.replace(config, ranges=config.ranges | wide), reference
        )

    one = fit("encoder/Transpose")  # the normalised image, which only the stem reads
    assert one.passed and one.float_parts[0] == "encoder.backbone.stem" and one.agreement == 1
    every = fit("encoder")
    assert not every.passed and every.expected_agreement < every.required == 0.97
    assert (len(every.float_parts), len(symmetric_parts(mini_bundle))) == (4, 8)
