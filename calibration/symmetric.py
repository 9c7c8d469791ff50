"""The backbone as TensorRT takes int8: symmetric Q/DQ pairs before each convolution, from the CPU form's ranges."""

from pathlib import Path

import numpy as np
import onnx_ir as ir

from ..engine.bundle import CALIBRATION, Bundle
from .convolutions import backbone_part, channel_codes, is_convolution, range_of
from .graphs import add_node, constant, save
from .plan import Plan


def write_symmetric_encoder(bundle: Bundle, target: Path) -> None:
    model = ir.load(bundle.path(bundle.manifest.stages["encoder"].file))
    graph, plan = model.graph, Plan.read(bundle.path(CALIBRATION))
    real = np.float16 if bundle.manifest.precision == "fp16" else np.float32
    least = float(np.finfo(np.float16).smallest_normal)
    pairs: dict[ir.Value, ir.Value] = {}

    def pair(value: ir.Value, name: str, scale: np.ndarray, **axis: int) -> ir.Value:
        parameters = (scale.astype(real), np.zeros(scale.shape, np.int8))
        code = add_node(graph, "QuantizeLinear", f"{name}:Q", value, *parameters, **axis)
        return add_node(graph, "DequantizeLinear", f"{name}:DQ", code, *parameters, **axis)

    for node in list(graph):
        source, weight = [*node.inputs, None, None][:2]
        if source is None or weight is None or backbone_part(node) in plan.float_parts:
            continue
        if is_convolution(node):
            if source not in pairs:
                reach = max(np.abs(range_of(source, plan.ranges)))
                pairs[source] = pair(source, str(source.name), np.array(max(reach / 127, least)))
            scales = channel_codes(np.asarray(constant(weight)), least)[1]
            node.replace_input_with(0, pairs[source])
            node.replace_input_with(1, pair(weight, f"{node.name}:weight", scales, axis=0))
        elif node.op_type == "Add" and weight in pairs:  # a shortcut in int8 lets the sum fuse into its convolution
            node.replace_input_with(1, pairs[weight])
    save(model, target)
