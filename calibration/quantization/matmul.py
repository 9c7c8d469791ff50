"""Matmuls in int8 and int4. No scale is shared between frames, so no result depends on its neighbours."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from .config import QuantizedModules
from .graphs import CONTRIB, add_constant, add_node, constant, enclosing_module, operand, replace
from .weights import unsaturating_scale

_BLOCKS = {8: 128, 4: 256}  # by bits. Their kernels are the fastest, even where a last block must be padded
_CLIPS = (1.0, 0.9, 0.8)  # shares of a block's peak that int4 may stop at
_MIN_OUTPUTS = 16  # the attention gates stay float
_LARGE_VOCABULARY, _CANDIDATES = 8192, 32  # the second is twice the most beams


def matmul_part(node: ir.Node, modules: QuantizedModules) -> str | None:
    """Returns which of the stage's `matmuls` modules a MatMul lies in, or None for any other node."""
    return enclosing_module(node, modules.matmuls) if node.op_type == "MatMul" else None


def quantize_matmuls(graph: ir.Graph, modules: QuantizedModules, float_parts: Sequence[str], bits: int) -> None:
    """Quantizes the weights of the stage's `matmuls`, less `float_parts`. `bits` is 8 or 4, for blockwise weights."""
    for node in list(graph):
        part = matmul_part(node, modules)
        if part is None or part in float_parts:
            continue
        weight = constant(node.inputs[1])  # None where both operands are activations, as in attention
        if weight is None or weight.ndim != 2 or weight.shape[1] < _MIN_OUTPUTS:
            continue
        name, source, weight = f"{node.name}:int8", operand(node), weight.astype(np.float32)
        if enclosing_module(node, modules.per_channel):
            replace(node.outputs[0], _per_channel(graph, name, source, weight))
        elif bits == 8 and node.outputs[0].name == "logits" and weight.shape[1] >= _LARGE_VOCABULARY:
            replace(node.outputs[0], _rescored(graph, name, source, weight))
        else:
            replace(node.outputs[0], _blockwise(graph, name, source, weight, bits, _BLOCKS[bits]))


def store_embedding_in_fp16(graph: ir.Graph, module: str) -> None:
    """Halves the bytes of the embedding table in `module`. Its rows are cast back to fp32 as they are read."""
    for node in [node for node in graph if node.op_type == "Gather" and enclosing_module(node, [module])]:
        name, table = f"{node.name}:int8", np.asarray(constant(node.inputs[0]), np.float16)
        rows = add_node(graph, "Gather", name, table, node.inputs[1])
        replace(node.outputs[0], add_node(graph, "Cast", f"{name}:float", rows, to=ir.DataType.FLOAT))


def _blockwise(graph: ir.Graph, name: str, source: ir.Value, weight: np.ndarray, bits: int, block: int) -> ir.Value:
    """Returns `source @ weight` with a scale for each block of weights and activations, as T5's outliers need."""
    inputs, outputs = weight.shape
    block = min(block, max(1 << (inputs - 1).bit_length(), 16))
    blocks = np.ascontiguousarray(np.pad(weight.T, ((0, 0), (0, -inputs % block)))).reshape(outputs, -1, block)
    scales = _int4_scales(blocks) if bits == 4 else np.abs(blocks).max(2).clip(1e-12) / 127
    codes = ((blocks / scales[..., None]).round() + 2 ** (bits - 1)).clip(0, 2**bits - 1).astype(np.uint8)
    if bits == 4:
        codes = codes[..., ::2] | codes[..., 1::2] << 4
    sizes = {"K": inputs, "N": outputs, "bits": bits, "block_size": block, "accuracy_level": 4}
    return add_node(graph, f"{CONTRIB}.MatMulNBits", name, source, codes, scales, before=None, **sizes)


def _rescored(graph: ir.Graph, name: str, source: ir.Value, weight: np.ndarray) -> ir.Value:
    """Returns an output layer's logits: all of them from int4 weights, and then the best few again from fp16 ones.

    That reads half the bytes of int8, and is more exact for every token that a search can choose.
    """
    coarse = _blockwise(graph, f"{name}:coarse", source, weight, 4, _BLOCKS[8])
    best = ir.node("TopK", [coarse, add_constant(graph, f"{name}:count", np.array([_CANDIDATES]))], num_outputs=2)
    graph.append(best)
    candidates, table = best.outputs[1], weight.T.astype(np.float16)
    same_shape = (value for value in graph.initializers.values() if value.const_value.shape == table.shape)  # type: ignore[union-attr]
    tied = next((value for value in same_shape if np.array_equal(np.asarray(constant(value)), table)), table)
    rows = add_node(graph, "Gather", f"{name}:rows", tied, candidates)
    rows = add_node(graph, "Cast", f"{name}:float", rows, to=ir.DataType.FLOAT)
    column = add_node(graph, "Unsqueeze", f"{name}:column", source, np.array([3]))
    exact = add_node(graph, "MatMul", f"{name}:exact", rows, column)
    exact = add_node(graph, "Squeeze", f"{name}:flat", exact, np.array([3]))
    return add_node(graph, "ScatterElements", name, coarse, candidates, exact, axis=2)


def _int4_scales(blocks: np.ndarray) -> np.ndarray:
    """Takes (outputs, blocks, block size) weights, and returns the int4 scale of each block.

    Codes run from -8 to 7, so a scale's sign puts its block's peak at -8. Clipping the peak may lose less.
    """
    low, high = blocks.min(2), blocks.max(2)
    peak = np.where(high > -low, high.clip(1e-12), low.clip(None, -1e-12))
    errors = []
    for clip in _CLIPS:
        exact = blocks * (-8 / clip / peak)[..., None]
        exact -= exact.round().clip(-8, 7)
        errors.append(np.einsum("obi,obi->ob", exact, exact) * clip**2)
    return peak * np.array(_CLIPS, np.float32)[np.argmin(errors, 0)] / -8


def _per_channel(graph: ir.Graph, name: str, source: ir.Value, weight: np.ndarray) -> ir.Value:
    """Returns `source @ weight` with a scale for each output channel, which is twice as fast on a frame's many tokens.

    The activations share one scale, which is safe since a CPU runs these stages one frame at a time.
    """
    scales = unsaturating_scale(weight.T)
    return add_node(
        graph, f"{CONTRIB}.DynamicQuantizeMatMul", name, source, (weight / scales).round().astype(np.int8), scales
    )
