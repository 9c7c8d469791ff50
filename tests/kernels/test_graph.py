import re
from functools import partial

import numpy as np
import pytest
from emulator import needs_compiler, run_on_cpu
from lesioncap.benchmarks.gpu.graph_parity import check_kernels
from lesioncap.engine import ModelError
from lesioncap.kernels.graph import GraphKernels
from lesioncap.kernels.launch import Program
from lesioncap.models.config import GraphConfig


def emulate(kernels, weights, tensors, source=None):
    program, frames = kernels.program(), len(tensors["heat"])
    scratch = {name: np.zeros(shape, np.float32) for name, shape in kernels.scratch(frames).items()}
    run_on_cpu(Program(source or program.source, program.macros), kernels.launches(frames), tensors | weights | scratch)
    assert not scratch["arrived"].view(np.uint32).any(), "the next launch needs its counters at zero"


@needs_compiler
@pytest.mark.parametrize(
    ("config", "grid", "width", "half", "kinds"),
    [
        (GraphConfig(), 16, 768, True, 2),
        (GraphConfig(hidden=128, threshold=0.6), 10, 128, False, 2),
        (GraphConfig(hidden=128), 16, 128, False, 1),
        (GraphConfig(nodes=3, hidden=50, threshold=0.6, sigma=0.4, cosine_weight=0.8), 6, 40, False, 1),
    ],
    ids=["paper-fp16", "mini-fp32", "one-map", "ragged"],
)
def test_kernel_source_matches_pytorch_when_run_on_the_cpu(config, grid, width, half, kinds):
    assert check_kernels(emulate, config, grid, width, half, kinds) < 1e-4


@needs_compiler
def test_the_comparison_notices_unclamped_edges(tmp_path):
    source, broken = Program.of("graph.cu", {}).source, tmp_path / "graph.cu"
    broken.write_text(source.read_text().replace("fmaxf(weight, 0)", "weight").replace('#include "intrinsics.cuh"', ""))
    with pytest.raises(ModelError, match="nodes"):
        check_kernels(partial(emulate, source=broken), GraphConfig(hidden=32), 8, 32, False)


@pytest.mark.parametrize("capability", [75, 80, 89, 90])
@pytest.mark.parametrize(
    ("width", "half", "kinds"), [(768, True, 2), (768, False, 1), (128, True, 2), (1024, False, 1)]
)
def test_kernels_compile_without_spills(capability, width, half, kinds):
    pytest.importorskip("cuda.bindings")
    from lesioncap.kernels.compile import compile_cubin

    kernels = GraphKernels(16, 8, width, min(width, 512), half, 0.5, 0.25, 0.5, 0.5, kinds)
    cubin, report = compile_cubin(kernels.program(), capability)
    assert kernels.supported
    assert cubin.startswith(b"\x7fELF")
    assert report.count(f"for 'sm_{capability}'") == 3
    assert re.findall(r"(\d+) bytes (?:stack frame|spill stores|spill loads)", report) == ["0"] * 9
