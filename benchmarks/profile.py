"""Where a caption's time goes on a CPU, and the least that a decode step could take."""

import math
import time
from collections import Counter
from collections.abc import Callable
from functools import partial

import numpy as np
import onnx
import torch

from ..calibration.quantization.config import QuantizationConfig
from ..engine import Captioner
from ..engine.backends.base import Run
from ..engine.backends.onnxruntime import OrtBackend
from ..engine.bundle.manifest import CALIBRATION, Bundle
from .latency import Work, caption_forced


class _Clocked(OrtBackend):
    def __init__(self, bundle: Bundle, threads: int) -> None:
        super().__init__(bundle, threads)
        self.seconds: dict[str, float] = Counter()  # type: ignore[assignment]

    def bind(self, stage: str, inputs: dict[str, np.ndarray], outputs: dict[str, np.ndarray]) -> Run:
        return partial(self._clock, stage, super().bind(stage, inputs, outputs))

    def _clock(self, stage: str, run: Run) -> None:
        started = time.perf_counter()
        run()
        self.seconds[stage] += time.perf_counter() - started


def stage_times(bundle: Bundle, work: Work, tokens: int, threads: int, runs: int) -> dict[str, float]:
    """Median milliseconds a caption. `host` is all that is no stage: reading, preparing, searching, formatting."""
    backend, rows = _Clocked(bundle, threads), []
    with Captioner(bundle, backend) as captioner:
        for _ in range(runs + 1):
            backend.seconds.clear()
            started = time.perf_counter()
            caption_forced(captioner, work, tokens)
            rows.append({**backend.seconds, "host": time.perf_counter() - started - sum(backend.seconds.values())})
    return {name: round(1000 * float(np.median([row[name] for row in rows[1:]])), 2) for name in rows[0]}


def step_bits(bundle: Bundle) -> int:
    """The bits of each weight in the decode step's matmuls."""
    precision = bundle.manifest.precision
    if precision == "int8":
        return 4 if QuantizationConfig.read(bundle.path(CALIBRATION)).int4_step else 8
    return 16 if precision == "fp16" else 32


def precision_of(captioner: Captioner) -> str:
    """Its precision in words, with the decode step's where that is lower."""
    precision = captioner.backend.precision
    return f"{precision}, int4 decode step" if step_bits(captioner.bundle) == 4 else precision


def step_bytes(bundle: Bundle) -> int:
    """What one token must read: the step's weights, less the tables that it looks a row up in, and its memory."""
    stage = bundle.manifest.stages["step"]
    graph = onnx.load(bundle.path(stage.file), load_external_data=False).graph
    tables = {node.input[0] for node in graph.node if node.op_type == "Gather"}
    multiplied = {name for node in graph.node if node.op_type != "Gather" for name in node.input}
    weights = sum(
        math.prod(tensor.dims) * onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
        for tensor in graph.initializer
        if tensor.name in multiplied or tensor.name not in tables
    )
    remembered = (spec for name, spec in stage.inputs.items() if name.startswith("memory_"))
    return weights + sum(math.prod(map(int, spec.shape[1:])) * np.dtype(spec.dtype).itemsize for spec in remembered)


def reader(size: int) -> Callable[[], object]:
    """Reads that many bytes once, on PyTorch's threads. Repeated, it meets the caches as a step's weights do."""
    block = torch.ones(size // 4)
    return block.sum
