import ctypes
import re
import shutil
import subprocess
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from lesioncap.benchmarks.kernel_parity import check_kernels
from lesioncap.engine import ModelError
from lesioncap.kernels.graph import SOURCE, THREADS, GraphKernels
from lesioncap.models.config import GraphConfig

needs_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="needs g++ to run the kernels on the CPU")


def emulate(folder, source, kernels, weights, tensors):
    exports = "".join(f"EXPORT({launch.kernel})\n" for launch in kernels.launches())
    header = Path(__file__).with_name("emulate.h")
    flags = ["-std=c++20", "-O1", "-shared", "-fPIC", "-pthread", "-fno-gnu-unique", "-include", header]
    flags += [f"-D{macro}" for macro in kernels.macros()]
    subprocess.run(["g++", *flags, "-xc++", "-", "-o", folder / "k.so"], input=source + exports, text=True, check=True)
    library, frames = ctypes.CDLL(str(folder / "k.so")), len(tensors["heat"])
    scratch = {name: np.zeros(shape, np.float32) for name, shape in kernels.scratch(frames).items()}
    arrays = tensors | weights | scratch
    for launch in kernels.launches():
        pointers = (ctypes.c_void_p * len(launch.arguments))(*(arrays[name].ctypes.data for name in launch.arguments))
        getattr(library, f"launch_{launch.kernel}")(launch.blocks, frames, THREADS, pointers)
    assert not scratch["arrived"].view(np.uint32).any(), "the next launch needs its counters at zero"


@needs_compiler
@pytest.mark.parametrize(
    ("config", "grid", "width", "half"),
    [
        (GraphConfig(), 16, 768, True),
        (GraphConfig(hidden=128), 16, 128, False),
        (GraphConfig(nodes=3, hidden=50, threshold=0.6, sigma=0.4, cosine_weight=0.8), 6, 40, False),
    ],
    ids=["paper-fp16", "mini-fp32", "ragged"],
)
def test_kernel_source_matches_pytorch_when_run_on_the_cpu(tmp_path, config, grid, width, half):
    assert check_kernels(partial(emulate, tmp_path, SOURCE.read_text()), config, grid, width, half) < 1e-4


@needs_compiler
def test_the_comparison_notices_unclamped_edges(tmp_path):
    broken = SOURCE.read_text().replace("fmaxf(weight, 0)", "weight")
    with pytest.raises(ModelError, match="nodes"):
        check_kernels(partial(emulate, tmp_path, broken), GraphConfig(hidden=32), 8, 32, False)


@pytest.mark.parametrize("capability", [75, 80, 90])
@pytest.mark.parametrize(("width", "half"), [(768, True), (768, False), (128, True), (1024, False)])
def test_kernels_compile_without_spills(capability, width, half):
    pytest.importorskip("cuda.core")
    from lesioncap.kernels.compile import compile_cubin

    kernels = GraphKernels(16, 8, width, min(width, 512), half, 0.5, 0.25, 0.5, 0.5)
    cubin, report = compile_cubin(SOURCE, kernels.macros(), capability)
    assert kernels.supported
    assert cubin.startswith(b"\x7fELF")
    assert report.count(f"for 'sm_{capability}'") == 3
    assert re.findall(r"(\d+) bytes (?:stack frame|spill stores|spill loads)", report) == ["0"] * 9
