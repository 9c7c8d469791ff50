"""The ranges of the encoder's activations on real frames."""

import tempfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import onnx_ir as ir

from ..engine.bundle import Bundle
from ..engine.ort import open_session
from ..engine.preprocess import View
from .graphs import add_node, save

_MEASURED = ("Conv", "Relu", "Mul", "ReduceMean")
_PERCENTILE = 90  # of the frames' own extremes: one odd frame should not cost every other its resolution


def measure_ranges(bundle: Bundle, views: Iterable[View]) -> dict[str, tuple[float, float]]:
    model = ir.load(bundle.path(bundle.manifest.stages["encoder"].file))
    graph = model.graph
    nodes = [node for node in graph if ".backbone" in (node.name or "") and node.op_type in _MEASURED]
    # The normalised image is the first convolution's input.
    values = [value for value in (nodes[0].inputs[0], *(node.outputs[0] for node in nodes)) if value]
    graph.outputs.clear()
    for value in values:
        for op in ("ReduceMin", "ReduceMax"):
            extreme = add_node(graph, op, f"{value.name}:{op}", value, keepdims=0)
            extreme.dtype = ir.DataType.FLOAT
            graph.outputs.append(extreme)
    with tempfile.TemporaryDirectory() as folder:
        save(model, Path(folder) / "ranges.onnx")
        session = open_session(Path(folder) / "ranges.onnx")
        extremes = np.array(
            [session.run(None, {"image": v.image[None], "field": v.field.reshape(1, -1)}) for v in views]
        )
        del session
    lows = np.percentile(extremes[:, ::2], 100 - _PERCENTILE, axis=0).clip(max=0)
    highs = np.percentile(extremes[:, 1::2], _PERCENTILE, axis=0).clip(min=1e-6)
    return {str(v.name): (float(low), float(high)) for v, low, high in zip(values, lows, highs, strict=True)}
