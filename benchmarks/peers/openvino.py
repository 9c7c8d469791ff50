"""The image encoder's time, beside OpenVINO on the same graph."""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ...calibration.quantization.config import QuantizationConfig
from ...calibration.quantization.graphs import save
from ...calibration.quantization.symmetric import has_backbone, symmetric_stage
from ...engine import Captioner, Frame
from ...engine.backends.onnxruntime import open_session
from ...engine.bundle.manifest import CALIBRATION, Bundle
from ..latency import interleave


def encoder_times(
    engine: Captioner, source: Bundle, frame: Frame, threads: int, runs: int, scratch: Path
) -> dict[str, Any]:
    """Times the engine's bundle and its float `source`, and gives each one's error against the latter.

    OpenVINO gets the float graph, and for int8 the Q/DQ form that TensorRT takes. Each name ends in its precision.
    """
    stage = "sam" if "sam" in source.manifest.stages else "encoder"
    spec = source.manifest.stages[stage]
    tensors = engine.pipeline.prepare(frame).tensors()
    feed = {name: np.asarray(tensors[name], tensor.dtype)[None] for name, tensor in spec.inputs.items()}
    runners: dict[str, Callable[[], Any]] = {}
    for bundle in (engine.bundle, source):
        session = open_session(bundle.path(spec.file), threads, may_saturate=bundle.manifest.int8_may_saturate)
        runners[f"engine_{bundle.manifest.precision}"] = partial(session.run, None, feed)
    core = _core()
    forms = {"fp32": (source.path(spec.file), "f32")}
    if "BF16" in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
        forms["bf16"] = source.path(spec.file), "bf16"
    if has_backbone(source) and CALIBRATION in engine.bundle.manifest.files:
        config = QuantizationConfig.read(engine.bundle.path(CALIBRATION))
        save(symmetric_stage(source, config, config.float_parts), scratch / "symmetric.onnx")
        forms["int8"] = scratch / "symmetric.onnx", "f32"
    for precision, (file, float_type) in forms.items():
        model = core.read_model(file)
        model.reshape({name: list(values.shape) for name, values in feed.items()})
        settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": float_type}
        runners[f"openvino_{precision}"] = partial(core.compile_model(model, "CPU", settings), feed)

    exact = runners[f"engine_{source.manifest.precision}"]()[0]
    errors = {name: np.linalg.norm(run()[0] - exact) / np.linalg.norm(exact) for name, run in runners.items()}
    return {
        "stage": stage,
        "median_ms": {name: timing.median_ms for name, timing in interleave(runners, runs).items()},
        "relative_error": {name: round(float(error), 4) for name, error in errors.items()},
    }


def _core() -> Any:
    # OpenVINO reports to its makers as it is imported. Without this module, it uses a stub that sends nothing.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino

    return openvino.Core()
