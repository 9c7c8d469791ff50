import dataclasses

import onnx
import pytest
import torch
from lesioncap.app.cli import models
from lesioncap.engine import Captioner, ModelError
from lesioncap.engine.families.colitis.lux import LuxPipeline
from lesioncap.export import bundle as exporting
from lesioncap.models.backend import torch_captioner, torch_pipeline


def test_an_interrupted_export_leaves_nothing(tmp_path, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(exporting, "export_stage", interrupt)
    with pytest.raises(KeyboardInterrupt):
        models.export("lux-mini", tmp_path / "bundle")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("weight", "stage"), [("graph.second.weight", "graph"), ("decoder.final_norm.weight", "step")])
def test_the_check_names_the_stage_that_differs(mini_float, mini_model, frames, weight, stage):
    exported = LuxPipeline(mini_float.bundle.manifest, mini_float.bundle.tokenizer(), mini_float.backend)
    exporting.check_stages(exported, torch_pipeline(*mini_model), frames[0])
    mini_model[0].get_parameter(weight)[:20] *= 1.5
    with pytest.raises(ModelError, match=f"The {stage} stage"):
        exporting.check_stages(exported, torch_pipeline(*mini_model), frames[0])


def test_an_fp16_bundle_multiplies_in_fp16_and_normalises_in_fp32(mini_fp16):
    seen = set()
    for stage in mini_fp16.manifest.stages.values():
        graph = onnx.load(mini_fp16.path(stage.file), load_external_data=False).graph
        types = {value.name: value.type.tensor_type.elem_type for value in [*graph.value_info, *graph.output]}
        seen |= {(node.op_type, types.get(node.output[0])) for node in graph.node}
    half, single = onnx.TensorProto.FLOAT16, onnx.TensorProto.FLOAT
    assert {kind for op, kind in seen if op in ("Conv", "MatMul", "Gemm")} == {half}
    assert {kind for op, kind in seen if op in ("RMSNormalization", "Softmax")} == {single}


def test_a_true_fp16_run_keeps_the_captions(mini_fp16, mini_float, frames):
    half = torch_captioner(mini_fp16.folder, "cpu")  # ONNX Runtime's CPU kernels would widen to fp32
    assert half.backend.allocate((1,), mini_fp16.manifest.stages["step"].inputs["cache_k0"].dtype).dtype == torch.half
    for ours, theirs in zip(half.caption_many(frames[:3]), mini_float.caption_many(frames[:3]), strict=True):
        assert (ours.caption, ours.model["precision"]) == (theirs.caption, "fp16")


def test_an_export_carries_the_gate(mini_fp16, mini_float, frames):
    assert [path.name for path in mini_fp16.calibration_files()] == ["gate.safetensors", "calibration.json"]
    ours = Captioner.load(mini_fp16.folder, "cpu").caption(frames[0])
    assert dataclasses.astuple(ours.grade)[0] == mini_float.caption(frames[0]).grade.label


def test_fp16_and_int8_do_not_go_back_to_fp32(mini_fp16, mini_int8, tmp_path):
    for source, message in ((mini_fp16, "cannot become fp32"), (mini_int8, "CPU-only int8")):
        with pytest.raises(ModelError, match=message):
            models.export(str(source.folder), tmp_path / "bundle")
