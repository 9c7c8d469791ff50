"""The backbone in int8, as Q/DQ pairs with static ranges, so that no frame depends on its neighbours."""

import re

import numpy as np
import onnx_ir as ir

from ..engine.errors import ModelError
from .graphs import CONTRIB, add_node, constant, replace
from .plan import Plan

_PART = re.compile(r"encoder\.backbone\.(?:stem|stages\.\d+\.\d+|attention\.\d+)")
_SAME_RANGE = ("MaxPool", "AveragePool", "Transpose", "Reshape", "Unsqueeze", "ReduceMax")


def backbone_part(node: ir.Node) -> str | None:
    """The stem, residual block or CBAM that a node belongs to."""
    match = _PART.match(node.name or "")
    return match[0] if match else None


def quantize_backbone(graph: ir.Graph, plan: Plan) -> None:
    """For ONNX Runtime on a CPU: uint8 maps from the image to the last stage, CBAM included."""
    editor = _Editor(graph, plan)
    for node in list(graph):
        if backbone_part(node) in plan.float_parts:
            continue
        first = node.inputs[0] if node.inputs else None
        if is_convolution(node):
            editor.convolution(node)
        elif first is None or first not in editor.codes:
            continue
        elif node.op_type == "ReduceMean":
            editor.mean(node, first)
            continue
        elif node.op_type in ("Add", "Mul") and backbone_part(node):
            editor.quantize_input(node, 1)
        elif node.op_type not in _SAME_RANGE:
            continue
        consumers = node.outputs[0].consumers()
        fused = consumers[0] if [consumer.op_type for consumer in consumers] == ["Relu"] else node
        # ONNX Runtime picks an integer kernel only for a node that Q/DQ pairs surround.
        editor.quantize_output(fused.outputs[0], keep=node.op_type != "ReduceMax")


def is_convolution(node: ir.Node) -> bool:
    return node.op_type == "Conv" and ".convolution/" in (node.name or "")  # not CBAM's two-channel one


def range_of(value: ir.Value, ranges: dict[str, tuple[float, float]]) -> tuple[float, float]:
    """The measured range of a value, or of the one that it merely rearranges."""
    node = value.producer()
    if value.name in ranges:
        return ranges[value.name]
    if node is None or node.inputs[0] is None:
        raise ModelError("The int8 ranges do not fit this bundle's encoder; calibrate it again.")
    return range_of(node.inputs[0], ranges)


class _Editor:
    def __init__(self, graph: ir.Graph, plan: Plan) -> None:
        self.graph, self.ranges = graph, dict(plan.ranges)
        self.codes: dict[ir.Value, ir.Value] = {}  # a dequantized map, and the integers behind it
        self._pairs: dict[ir.Value, ir.Value] = {}

    def parameters(self, value: ir.Value) -> tuple[np.ndarray, np.ndarray]:
        low, high = range_of(value, self.ranges)
        scale = (high - low) / 255
        return np.array(scale, np.float32), np.array(round(-low / scale), np.uint8)

    def pair(self, value: ir.Value) -> ir.Value:
        if value not in self._pairs:
            parameters = self.parameters(value)
            code = add_node(self.graph, "QuantizeLinear", f"{value.name}:Q", value, *parameters)
            self._pairs[value] = add_node(self.graph, "DequantizeLinear", f"{value.name}:DQ", code, *parameters)
        return self._pairs[value]

    def quantize_input(self, node: ir.Node, index: int) -> None:
        value = node.inputs[index]
        if value is not None and value not in self.codes:
            node.replace_input_with(index, self.pair(value))

    def quantize_output(self, value: ir.Value, keep: bool) -> None:
        uses, restored = list(value.uses()), self.pair(value)
        for node, index in uses:
            node.replace_input_with(index, restored)
        if keep and (dequantize := restored.producer()) and dequantize.inputs[0]:
            self.codes[restored] = dequantize.inputs[0]

    def convolution(self, node: ir.Node) -> None:
        self.quantize_input(node, 0)
        weight, bias, source = constant(node.inputs[1]), constant(node.inputs[2]), node.inputs[0]
        assert weight is not None and bias is not None and source is not None
        codes, scale = channel_codes(weight)
        # A dead channel has weights near 0 and a bias that would overflow int32 at their scale.
        bias_scale = self.parameters(source)[0] * scale
        if (floor := np.abs(bias) / 2**30 / bias_scale).max() > 1:
            codes, scale = channel_codes(weight, scale * floor)
            bias_scale = self.parameters(source)[0] * scale
        arrays = (codes, scale), ((bias / bias_scale).round().astype(np.int32), bias_scale)
        for index, (integers, scales) in enumerate(arrays, 1):
            zeros = np.zeros(len(scales), integers.dtype)
            name = f"{node.name}:weight{index}"
            node.replace_input_with(
                index, add_node(self.graph, "DequantizeLinear", name, integers, scales, zeros, axis=0)
            )

    def mean(self, node: ir.Node, source: ir.Value) -> None:
        """CBAM's means of a (batch, height, width, channels) map, which would otherwise be made float whole."""
        output, name, axes = node.outputs[0], f"{node.name}:mean", constant(node.inputs[1])
        assert source.producer() and output.shape and axes is not None
        over_cells = axes.size == 2
        sizes = [int(str(size)) for size in output.shape[1:]]
        code = self.codes[source]
        if not over_cells:  # to a channels-first pool, each cell is then one channel
            code = add_node(self.graph, "Reshape", f"{name}:cells", code, np.array([0, np.prod(sizes), -1]))
        parameters = (*self.parameters(source), *self.parameters(output))
        pool = f"{CONTRIB}.QLinearGlobalAveragePool"
        code = add_node(self.graph, pool, name, code, *parameters, channels_last=int(over_cells))
        code = add_node(self.graph, "Reshape", f"{name}:shaped", code, np.array([0, *sizes]))
        replace(output, add_node(self.graph, "DequantizeLinear", f"{name}:DQ", code, *parameters[2:]))


def channel_codes(weight: np.ndarray, least: np.ndarray | float = 1e-12) -> tuple[np.ndarray, np.ndarray]:
    """Symmetric int8 weights with a scale for each output channel."""
    rows = weight.reshape(len(weight), -1).astype(np.float32)
    scale = np.maximum(np.abs(rows).max(1) / 127, least).astype(np.float32)
    return (rows / scale[:, None]).round().astype(np.int8).reshape(weight.shape), scale
