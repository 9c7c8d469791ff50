"""`lux-mini` on each GPU back end, against the CPU."""

import numpy as np
import pytest
from backend_contract import BackendContract, assert_same_captions
from lesioncap.engine import Captioner
from lesioncap.engine.backends.cuda import backend as cuda_backend
from lesioncap.engine.backends.cuda.engines import installed_runtimes
from lesioncap.engine.backends.cuda.stream import Stream
from lesioncap.engine.backends.selection import has_ort_cuda
from lesioncap.engine.bundle import golden
from lesioncap.export.bundle import export_bundle
from lesioncap.export.engines import build_engines
from lesioncap.models.backend import torch_captioner
from lesioncap.models.checkpoint import load_bundle


@pytest.fixture(scope="module")
def weights_in_fp16(mini_bundle, tmp_path_factory):
    """`lux-mini` in fp16 with no ONNX, which PyTorch does not need."""
    folder, frames = tmp_path_factory.mktemp("fp16") / "bundle", [frame for frame, _ in golden.read_cases(mini_bundle)]
    carried = mini_bundle.calibration_files()
    return export_bundle(*load_bundle(mini_bundle), folder, frames, fp16=True, carried=carried, onnx=False).folder


@pytest.fixture(scope="module", params=["pytorch-fp32", "pytorch-fp16", "onnxruntime", "tensorrt"])
def captioner(request, gpu, mini_bundle):
    name, _, precision = request.param.partition("-")
    if not {"pytorch": True, "onnxruntime": has_ort_cuda(), "tensorrt": installed_runtimes()}[name]:
        pytest.skip(f"needs {name} for the GPU")
    if gpu and precision == "fp16":
        pytest.skip("a CPU is slow at fp16 convolutions; test_families.py simulates them on smaller models")
    with pytest.MonkeyPatch.context() as patch:
        if gpu:  # a CPU is slow at this model's fused step; test_families.py runs it on smaller ones
            patch.setattr(cuda_backend, "fused_steps", lambda bundle: ())
        if name == "pytorch":
            loaded = torch_captioner(request.getfixturevalue("weights_in_fp16") if precision == "fp16" else "lux-mini")
        else:
            if name == "tensorrt":
                build_engines(mini_bundle, beams=[4])
            loaded = Captioner.load("lux-mini", "cuda", backend=name)
    with loaded:
        assert loaded.backend.name.startswith(name) and loaded.backend.device == "cuda"
        yield loaded


class TestContract(BackendContract):
    def test_closing_one_of_two_models_leaves_the_other_working(self, captioner, mini_float, frames):
        if captioner.backend.name != "pytorch":
            pytest.skip("only PyTorch's graphs share a workspace")
        with torch_captioner(captioner.bundle.folder, "cuda") as other:
            assert_same_captions(other, list(other.caption_many(frames[:2])), list(mini_float.caption_many(frames[:2])))
        assert_same_captions(captioner, list(captioner.caption_many(frames)), list(mini_float.caption_many(frames)))


def test_copies_keep_their_values_when_pinned_memory_runs_out(gpu):
    stream, arrays = Stream(), {str(n): np.full(5 << 20, n, np.uint8) for n in range(1, 6)}
    for _ in range(2):
        copies = stream.read(list(stream.upload(arrays).values()))
        assert all(map(np.array_equal, copies, arrays.values()))
