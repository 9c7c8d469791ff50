"""The backbone in int8, as Q/DQ pairs with static ranges, so that no frame depends on its neighbours."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from .config import QuantizationConfig
from .graphs import CONTRIB, add_node, constant, enclosing_module, operand, producer, replace
from .residual import fold_sums
from .weights import Convolution, Ranges, equalise, lookup, read_convolutions

_PARTS = ("stem", "stages.*.*", "attention.*")
_SAME_RANGE = ("MaxPool", "Reshape", "Unsqueeze")


def backbone_part(node: ir.Node, backbone: str) -> str | None:
    """Returns the stem, residual block or CBAM of the module `backbone` that a node lies in, or None."""
    return enclosing_module(node, [f"{backbone}.{part}" for part in _PARTS])


def quantized_nodes(graph: ir.Graph, backbone: str, float_parts: Sequence[str]) -> list[ir.Node]:
    """Returns the graph's nodes, less those of the backbone's parts that stay in float."""
    return [node for node in graph if backbone_part(node, backbone) not in float_parts]


def quantize_backbone(graph: ir.Graph, backbone: str, config: QuantizationConfig) -> None:
    """Rewrites the module `backbone` for ONNX Runtime on a CPU: uint8 maps from the image on, CBAM included."""
    convolutions = read_convolutions(graph, config)
    ranges = equalise(convolutions, config)
    fold_sums(graph, backbone, convolutions, config, ranges)
    for node, convolution in convolutions.items():
        convolution.write(graph, node)
    editor, stem = _Editor(graph, ranges), next(iter(convolutions))
    if backbone_part(stem, backbone) not in config.float_parts:
        editor.read_pixels(stem, convolutions[stem])
    for node in quantized_nodes(graph, backbone, config.float_parts):
        in_backbone = backbone_part(node, backbone) is not None
        first = node.inputs[0] if node.inputs else None
        if node in convolutions:
            editor.convolution(node, convolutions[node])
        elif node.op_type == "Transpose" and first and (first in editor.codes or (in_backbone and _is_relu(first))):
            editor.transpose(node)  # in the second case, into a CBAM after a block that stays in float
            continue
        elif first is None or first not in editor.codes:
            continue
        elif node.op_type == "Concat":
            editor.concatenate(node)
            continue
        elif node.op_type == "ReduceMean":
            editor.mean(node, first)
            continue
        elif node.op_type == "ReduceMax" and np.array_equal(np.asarray(constant(node.inputs[1])), [1]):
            editor.peak(node, first)
            continue
        elif node.op_type == "ReduceMax":  # CBAM's peak over the channels: what follows it is float
            editor.quantize_output(node.outputs[0])
            del editor.codes[editor.pair(node.outputs[0])]
            continue
        elif node.op_type in ("Add", "Mul") and in_backbone:
            editor.quantize_input(node, 1)
        elif node.op_type not in _SAME_RANGE:
            continue
        consumers = node.outputs[0].consumers()
        fused = consumers[0] if [consumer.op_type for consumer in consumers] == ["Relu"] else node
        # ONNX Runtime picks an integer kernel only for a node that Q/DQ pairs surround.
        editor.quantize_output(fused.outputs[0])
    shift_logits(graph, config.logit_offsets, config.finding_offsets)


def _is_relu(value: ir.Value) -> bool:
    node = value.producer()
    return node is not None and node.op_type == "Relu"


def shift_logits(graph: ir.Graph, grades: Sequence[float], findings: Sequence[float]) -> None:
    """Adds offsets to those of the heads' logits that the graph outputs, for the nodes that read them too."""
    offsets = {"grade_logits": grades, "finding_logits": findings}
    for logits in [output for output in graph.outputs if offsets.get(str(output.name))]:
        assert logits.dtype is not None and logits.shape is not None
        shape = [int(str(size)) for size in logits.shape[1:]]
        shift = np.array(offsets[str(logits.name)], logits.dtype.numpy()).reshape(shape)
        shifted = add_node(graph, "Add", f"{logits.name}:shifted", None, shift)
        replace(logits, shifted)
        producer(shifted).replace_input_with(0, logits)


class _Editor:
    """Inserts Q/DQ pairs into a graph, and remembers which values have them."""

    def __init__(self, graph: ir.Graph, ranges: Ranges) -> None:
        self.graph, self.ranges = graph, ranges
        self.codes: dict[ir.Value, ir.Value] = {}  # a dequantized map, and the integers behind it
        self._pairs: dict[ir.Value, ir.Value] = {}

    def parameters(self, value: ir.Value) -> tuple[np.ndarray, np.ndarray]:
        """Returns the scale and zero point of a value's range."""
        low, high = lookup(value, self.ranges).tolist()
        scale = (high - low) / 255
        return np.array(scale, np.float32), np.array(round(-low / scale), np.uint8)

    def pair(self, value: ir.Value) -> ir.Value:
        """Returns the value after a Q/DQ pair, which all of its readers share."""
        if value not in self._pairs:
            parameters = self.parameters(value)
            code = add_node(self.graph, "QuantizeLinear", f"{value.name}:Q", value, *parameters)
            self._pairs[value] = add_node(self.graph, "DequantizeLinear", f"{value.name}:DQ", code, *parameters)
            self.codes[self._pairs[value]] = code
        return self._pairs[value]

    def quantize_input(self, node: ir.Node, index: int) -> None:
        value = node.inputs[index]
        if value is not None and value not in self.codes:
            node.replace_input_with(index, self.pair(value))

    def quantize_output(self, value: ir.Value) -> None:
        uses, restored = list(value.uses()), self.pair(value)
        for node, index in uses:
            node.replace_input_with(index, restored)

    def read_pixels(self, node: ir.Node, stem: Convolution) -> None:
        """Feeds the stem the 8-bit image itself, and moves the normalisation into it, which spares a rounding.

        One zero point serves the three colours, so the padding is grey where it was the mean colour.
        """
        subtract = next(n for n in self.graph if n.op_type == "Sub")
        (multiply,) = subtract.outputs[0].consumers()
        mean, gain = (np.asarray(constant(n.inputs[1]))[:3] for n in (subtract, multiply))
        zero = np.round(mean.mean())
        stem.expect_shrunk(gain)
        stem.bias, stem.mean = stem.bias + stem.weight.sum((2, 3)) @ (zero - mean), stem.mean + mean - zero
        code = add_node(self.graph, "Transpose", "image:planes", self.graph.inputs[0], perm=[0, 3, 1, 2])
        self.ranges["image:DQ"] = (-float(zero), 255 - float(zero))
        pixels = add_node(
            self.graph, "DequantizeLinear", "image:DQ", code, np.array(1, np.float32), np.array(zero, np.uint8)
        )
        self.codes[pixels] = code
        node.replace_input_with(0, pixels)

    def convolution(self, node: ir.Node, convolution: Convolution) -> None:
        """Gives a convolution a uint8 input, int8 weights and an int32 bias."""
        self.quantize_input(node, 0)
        step = self.parameters(operand(node))[0]
        # A dead channel has weights near 0, and a bias that would overflow int32 at their scale.
        for_bias = np.abs(convolution.bias).clip(1e-3) / step / 2**29
        codes, scale, bias = convolution.quantized(least=np.maximum(for_bias, convolution.unsaturating_scale()))
        arrays = (codes, scale), ((bias / (step * scale)).round().astype(np.int32), step * scale)
        for index, (integers, scales) in enumerate(arrays, 1):
            zeros = np.zeros(len(scales), integers.dtype)
            name = f"{node.name}:weight{index}"
            node.replace_input_with(
                index, add_node(self.graph, "DequantizeLinear", name, integers, scales, zeros, axis=0)
            )

    def transpose(self, node: ir.Node) -> None:
        """Transposes the integers, so that no conversion is left when ONNX Runtime cancels the transpose."""
        self.quantize_input(node, 0)
        output, name, order = node.outputs[0], f"{node.name}:codes", node.attributes.get_ints("perm")
        code = add_node(self.graph, "Transpose", name, self.codes[operand(node)], perm=list(order or ()))
        turned = add_node(self.graph, "DequantizeLinear", f"{name}:DQ", code, *self.parameters(output))
        code.dtype, code.shape = ir.DataType.UINT8, output.shape
        replace(output, turned)
        self.codes[turned] = code

    def concatenate(self, node: ir.Node) -> None:
        """Joins maps of one range as integers."""
        self.quantize_input(node, 1)
        output, name = node.outputs[0], f"{node.name}:codes"
        code = add_node(self.graph, "Concat", name, *(self.codes[value] for value in node.inputs if value), axis=1)
        joined = add_node(self.graph, "DequantizeLinear", f"{name}:DQ", code, *self.parameters(output))
        output.replace_all_uses_with(joined)
        self.codes[joined] = code

    def mean(self, node: ir.Node, source: ir.Value) -> None:
        """Takes CBAM's mean of a (batch, height, width, channels) map in uint8, so that the map is not dequantized."""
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

    def peak(self, node: ir.Node, source: ir.Value) -> None:
        """Takes CBAM's peak of each channel of (batch, cells, channels) with a pool, which is five times as fast."""
        output, name, original = node.outputs[0], f"{node.name}:peak", self.codes[source].producer()
        shape = original.inputs[0].shape if original and original.inputs[0] else None
        assert shape is not None
        code = add_node(self.graph, "Unsqueeze", f"{name}:map", self.codes[source], np.array([1]))
        code = add_node(self.graph, f"{CONTRIB}.NhwcMaxPool", name, code, kernel_shape=[1, shape[1]])
        code = add_node(self.graph, "Flatten", f"{name}:flat", code)
        replace(output, add_node(self.graph, "DequantizeLinear", f"{name}:DQ", code, *self.parameters(source)))
