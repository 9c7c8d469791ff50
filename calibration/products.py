"""Matrix products in int8. `MatMulNBits` scales each row's activations alone, so rows never mix."""

import re

import numpy as np
import onnx_ir as ir

from .graphs import CONTRIB, add_node, constant, replace
from .plan import Plan

_PART = re.compile(r"encoder\.fusion|decoder(?:\.layers\.\d+)?")  # `decoder` alone is the output layer
_BLOCKS = (128, 64, 32, 16)
_MIN_OUTPUTS = 16  # the gates and the grade head stay float


def product_part(node: ir.Node) -> str | None:
    match = _PART.match(node.name or "")
    return match[0] if match and node.op_type == "MatMul" else None


def quantize_products(graph: ir.Graph, plan: Plan) -> None:
    for node in list(graph):
        name, part = f"{node.name}:int8", product_part(node)
        weight = constant(node.inputs[1]) if part and part not in plan.float_parts else None
        if weight is not None and weight.shape[1] >= _MIN_OUTPUTS:
            inputs, outputs = weight.shape
            if block := next((size for size in _BLOCKS if inputs % size == 0), None):
                blocks = weight.T.astype(np.float32).reshape(outputs, -1, block)
                scales = np.abs(blocks).max(2).clip(1e-12) / 127
                codes = ((blocks / scales[..., None]).round() + 128).astype(np.uint8)
                sizes = {"K": inputs, "N": outputs, "bits": 8, "block_size": block, "accuracy_level": 4}
                product = add_node(graph, f"{CONTRIB}.MatMulNBits", name, node.inputs[0], codes, scales, **sizes)
                replace(node.outputs[0], product)
        elif node.op_type == "Gather" and name.startswith("decoder.embedding/"):  # half the bytes, and as good
            table = np.asarray(constant(node.inputs[0]), np.float16)
            rows = add_node(graph, "Gather", name, table, node.inputs[1])
            replace(node.outputs[0], add_node(graph, "Cast", f"{name}:float", rows, to=ir.DataType.FLOAT))
