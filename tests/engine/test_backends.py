"""The back ends on the CPU, and a machine with no GPU. tests/gpu has the others."""

import copy
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import pytest
import torch
from backend_contract import BackendContract
from lesioncap.benchmarks.gpu.parity import check_a_b_a
from lesioncap.calibration.calibrate import quantize_as_calibrated
from lesioncap.engine import Captioner, DeviceError, InputError, ModelError
from lesioncap.engine.backends.selection import has_gpu, has_ort_cuda
from lesioncap.engine.bundle.store import locate
from lesioncap.engine.decoding.search import DecodingParams
from lesioncap.engine.families.colitis.lux import LuxPipeline
from lesioncap.engine.families.colitis.preprocessing import prepare
from lesioncap.models.backend import TorchBackend, torch_captioner

no_gpu = pytest.mark.skipif(has_gpu(), reason="is about a machine with no GPU")


class TestContract(BackendContract):
    @pytest.fixture(scope="class", params=["onnxruntime", "pytorch", "int8"])
    @classmethod
    def captioner(cls, request):
        if request.param == "pytorch":
            return torch_captioner("lux-mini", "cpu")
        return Captioner.load(locate("lux-mini", "int8" if request.param == "int8" else "fp32"), "cpu")


def test_a_stale_input_fails_a_b_a(mini_model, mini_bundle, frames):
    class Stale(TorchBackend):
        def write(self, buffer, values):
            if values.dtype != np.uint8 or not buffer.any():
                super().write(buffer, values if values.ndim != 2 or values.shape[1] != 256 else np.ones_like(values))

    with pytest.raises(ModelError, match="A, B, A"):
        check_a_b_a(LuxPipeline(mini_bundle.manifest, mini_bundle.tokenizer(), Stale(mini_model[0])), *frames[:2])


def test_looking_less_often_changes_no_token(mini, frames):
    pipeline = LuxPipeline(mini.bundle.manifest, mini.bundle.tokenizer(), copy.copy(mini.backend))
    pipeline.backend.asynchronous, pipeline.backend.encode_rows = True, 16
    readings = pipeline.infer(
        [prepare(frame, pipeline.manifest.preprocessing) for frame in frames * 2], DecodingParams(96)
    )
    assert [reading.tokens for reading in readings] == [r.token_ids for r in mini.caption_many(frames * 2)]


@pytest.mark.parametrize("beams", [1, 2])
def test_a_non_finite_value_raises_and_does_not_linger(mini_model, mini_bundle, frames, beams):
    model = mini_model[0]
    captioner = Captioner(mini_bundle, TorchBackend(model))
    wanted, weight = captioner.caption(frames[0], beams=beams), model.decoder.layers[0].qkv.weight
    kept = weight.clone()
    weight.fill_(torch.inf)
    with pytest.raises(ModelError, match="not finite"):
        captioner.caption(frames[0], beams=beams)
    weight.copy_(kept)
    assert captioner.caption(frames[0], beams=beams) == wanted


@no_gpu
def test_a_gpu_that_cannot_be_used_is_an_error(mini, frames):
    for options in ({"device": "cuda"}, {"backend": "tensorrt"}, {"model": "lux-base", "device": "cuda"}):
        with pytest.raises(DeviceError, match="CUDA"):
            Captioner.load(**options)
    with pytest.raises(DeviceError, match="CUDA"):
        torch_captioner("lux-mini", "cuda")
    with pytest.raises(InputError, match="device is one of"):
        Captioner.load(device="tpu")
    chosen = Captioner.load(device="auto").caption(frames[0]).model
    assert (chosen["device"], chosen["backend"]) == ("cpu", "onnxruntime")


@pytest.mark.skipif(has_ort_cuda(), reason="is about the CPU package")
@pytest.mark.filterwarnings("ignore")
def test_onnx_runtime_may_not_fall_back_to_the_cpu(mini_bundle):
    from lesioncap.engine.backends.onnxruntime import CUDA_PROVIDER, open_session

    with pytest.raises(DeviceError, match="onnxruntime-gpu"):
        open_session(mini_bundle.path("pick.onnx"), 1, CUDA_PROVIDER)


@pytest.mark.skipif(not find_spec("cuda"), reason="needs the gpu extra")
def test_the_gpu_modules_import_without_a_gpu():
    modules = ", ".join(f"lesioncap.engine.backends.cuda.{name}" for name in ("onnxruntime", "tensorrt"))
    script = f"import {modules}, sys; print('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "False\n"


def test_the_default_model_runs_the_int8_form_of_its_float_bundle(mini, mini_bundle, tmp_path):
    quantize_as_calibrated(mini_bundle, tmp_path / "int8")
    assert mini.backend.precision == "int8"
    for name in ("encoder.data", "step.data", "gate.safetensors"):
        ours, shipped = (np.fromfile(folder / name, np.uint8) for folder in (tmp_path / "int8", mini.bundle.folder))
        assert np.mean(ours == shipped) > 0.99  # a weight on the edge of a step may round either way
