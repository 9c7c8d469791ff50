"""The backbone's convolution weights in int8, for the CPU form and TensorRT's symmetric form alike.

A pretrained ResNet has channels that sit near 50 beside channels that stay under 1. With one range
for a map, the small ones lose their detail, and the large ones turn each weight's rounding into an
offset. Equalising the channels cures the first, and correcting the biases the second.
"""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ...engine.errors import ModelError
from .config import QuantizationConfig
from .graphs import add_constant, constant, module_of

LEAST_SCALE = float(np.finfo(np.float16).smallest_normal)
_QUIETEST = 0.02  # of a map's peak: a channel that hardly fired in calibration may yet do so
_STRENGTH = 0.75  # at 1 the channels peak exactly alike, and the next weights lose more than the map gains

Ranges = dict[str, tuple[float, float]]


@dataclass
class Convolution:
    """A convolution's parameters in fp32, while they are being rescaled."""

    weight: np.ndarray
    bias: np.ndarray
    mean: np.ndarray  # of each input channel

    def shrink_outputs(self, scale: np.ndarray) -> None:
        """Divides each output channel by its `scale`."""
        self.weight, self.bias = self.weight / scale[:, None, None, None], self.bias / scale

    def expect_shrunk(self, scale: np.ndarray) -> None:
        """Makes up for each input channel having been divided by its `scale`."""
        self.weight, self.mean = self.weight * scale[:, None, None], self.mean / scale

    def quantized(self, least: np.ndarray | float = LEAST_SCALE) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns symmetric int8 codes, each output channel's scale, and the bias less the rounding's mean effect."""
        scale = np.maximum(np.abs(self.weight).max((1, 2, 3)) / 127, least).astype(np.float32)
        codes = _round_kernels(self.weight / scale[:, None, None, None])
        offset = (codes * scale[:, None, None, None] - self.weight).sum((2, 3)) @ self.mean
        return codes.astype(np.int8), scale, self.bias - offset

    def unsaturating_scale(self) -> np.ndarray:
        """`unsaturating_scale`, for the channels-last order in which a CPU multiplies the weights."""
        return unsaturating_scale(self.weight.transpose(0, 2, 3, 1).reshape(len(self.weight), -1))

    def write(self, graph: ir.Graph, node: ir.Node, dtype: type = np.float32) -> None:
        """Gives `node` this weight and bias, as `dtype`."""
        for index, values in enumerate((self.weight, self.bias), 1):
            node.replace_input_with(index, add_constant(graph, f"{node.name}:float{index}", values.astype(dtype)))


def unsaturating_scale(weight: np.ndarray) -> np.ndarray:
    """Takes (outputs, inputs) weights. Returns each output's least scale at which no CPU's int8 product saturates.

    x86 without VNNI adds the products of each two neighbouring inputs in 16 bits. With activations of up to 255, those
    two codes may sum to 128 at most, and rounding may add 2. That costs a fifth of a bit, where 7-bit weights cost one.
    """
    pairs = np.pad(weight, ((0, 0), (0, weight.shape[1] % 2))).reshape(len(weight), -1, 2)
    return np.maximum(np.abs(pairs.sum(2)).max(1) / 126, np.abs(weight).max(1).clip(1e-12) / 127)


def _round_kernels(exact: np.ndarray) -> np.ndarray:
    """Rounds so that each kernel keeps its sum: mucosa is smooth, so the sum is most of what a kernel sees."""
    taps = exact.reshape(*exact.shape[:2], -1)
    codes = taps.round()
    missing = (taps - codes).sum(2, keepdims=True).round()
    closest = ((codes - taps) * np.sign(missing)).argsort(2).argsort(2)  # to rounding the other way
    return (codes + np.sign(missing) * (closest < np.abs(missing))).clip(-127, 127).reshape(exact.shape)


def is_convolution(node: ir.Node) -> bool:
    """Returns whether a node is one of a ResNet's own convolutions, and not CBAM's two-channel one."""
    return node.op_type == "Conv" and module_of(node).endswith(".convolution")


def lookup(value: ir.Value | None, table: dict) -> np.ndarray:
    """Returns a value's entry in one of the config's tables, or that of the value which it merely rearranges."""
    if value is None:
        raise ModelError("The int8 ranges do not fit this bundle's encoder; calibrate it again.")
    if value.name in table:
        return np.array(table[value.name], np.float32)
    node = value.producer()
    return lookup(node.inputs[0] if node else None, table)


def read_convolutions(graph: ir.Graph, config: QuantizationConfig) -> dict[ir.Node, Convolution]:
    """Returns the backbone's convolutions by node, each with its input's channel means from `config`."""
    convolutions = {}
    for node in filter(is_convolution, graph):
        node.resize_inputs(3)  # the exporter drops a bias of zeros
        weight, bias = np.array(constant(node.inputs[1]), np.float32), constant(node.inputs[2])
        bias = np.zeros(len(weight), np.float32) if bias is None else bias.astype(np.float32)
        convolutions[node] = Convolution(weight, bias, lookup(node.inputs[0], config.means))
    return convolutions


def channel_scale(peaks: np.ndarray) -> np.ndarray:
    """Returns what to divide a map's channels by, so that they peak more alike and none passes 1."""
    top = max(float(peaks.max()), 1e-6)
    return top * (peaks / top).clip(_QUIETEST) ** _STRENGTH


def equalise(convolutions: dict[ir.Node, Convolution], config: QuantizationConfig) -> Ranges:
    """Rescales each map that runs from one convolution straight to others. Returns the new ranges.

    ReLU and max pooling commute with a positive scale, so in float the network is unchanged.
    """
    ranges = dict(config.ranges)
    for node, producer in convolutions.items():
        relu = next(iter(node.outputs[0].consumers()), None)
        if relu is None or relu.op_type != "Relu":
            continue
        readers = relu.outputs[0].consumers()
        if [reader.op_type for reader in readers] == ["MaxPool"]:
            readers = readers[0].outputs[0].consumers()
        if set(readers) <= set(convolutions):
            scale = channel_scale(lookup(readers[0].inputs[0], config.peaks))
            producer.shrink_outputs(scale)
            for reader in readers:
                convolutions[reader].expect_shrunk(scale)
            ranges[str(relu.outputs[0].name)] = (0.0, 1.0)
    return ranges
