"""CPU-only edits of the decoders' stages. A GPU wants fixed shapes; a CPU would rather read fewer bytes."""

import numpy as np
import onnx_ir as ir
from msgspec.structs import replace

from ...engine.bundle.manifest import StageSpec, TensorSpec
from .config import TextEncoder
from .graphs import add_constant, add_node, enclosing_module, operand

COEFFICIENTS = "memory_coefficients"


def skip_unused_slots(graph: ir.Graph) -> None:
    """Makes self-attention read each cache only as far as it has been written. The rest was masked anyway."""
    inputs = {value.name: value for value in graph.inputs}
    beams = add_node(graph, "Shape", "used:beams", inputs["tokens"], start=1)
    last = add_node(
        graph, "Cast", "used:last", add_node(graph, "ReduceMax", "used:slot", inputs["slot"]), to=ir.DataType.INT64
    )
    end = add_node(graph, "Add", "used", last, beams)

    def cut(value: ir.Value, axis: int) -> None:
        uses = list(value.uses())
        used = add_node(graph, "Slice", f"{value.name}:used", value, np.array([0]), end, np.array([axis]))
        for node, index in uses:
            node.replace_input_with(index, used)

    for node in list(graph):
        for output in node.outputs:
            if not output.is_graph_output():
                output.shape = None  # some of those that were recorded no longer hold
        if node.op_type == "TensorScatter":
            cut(node.outputs[0], 2)
    cut(inputs["position"], 1)
    cut(inputs["hidden"], 2)


def skip_padding(graph: ir.Graph, encoder: TextEncoder) -> None:
    """Makes a text encoder's quantized matmuls leave out the padding, which is most of a prompt.

    The padding's rows become zeros.
    """
    text = next(value for value in graph.inputs if value.name == encoder.tokens)
    assert text.shape is not None
    length = np.array([text.shape[1]], np.int64)
    written = add_node(graph, "Cast", "text:written", add_node(graph, "Sign", "text:sign", text), to=ir.DataType.INT64)
    positions = add_node(graph, "Mul", "text:places", written, np.arange(1, length[0] + 1))
    end = add_node(graph, "Reshape", "text:end", add_node(graph, "ReduceMax", "text:last", positions), np.array([1]))
    rest = add_node(graph, "Sub", "text:rest", length, end)
    pads = add_node(graph, "Concat", "text:pads", np.array([0]), rest, axis=0)
    for node in [node for node in graph if node.op_type == "MatMulNBits" and enclosing_module(node, [encoder.module])]:
        output, rows = node.outputs[0], np.array([1])
        node.replace_input_with(0, add_node(graph, "Slice", f"{node.name}:cut", node.inputs[0], 0 * rows, end, rows))
        uses, output.shape = list(output.uses()), None
        whole = add_node(graph, "Pad", f"{node.name}:whole", output, pads, None, rows)
        for user, index in uses:
            user.replace_input_with(index, whole)


def project_onto_basis(graph: ir.Graph, spec: StageSpec, module: str, span: np.ndarray) -> StageSpec:
    """Makes a `memory` stage compute the K/V of a few basis vectors in place of the visual tokens'. Returns its spec.

    Each token is their mean plus a sum of `span`'s rows, and K and V are linear in it. So a token's K/V is the same sum
    of the basis's K/V. The stage also outputs those sums' coefficients, as (basis and other keys, all keys).
    """
    matmuls = [node for node in graph if node.op_type == "MatMul" and enclosing_module(node, [module])]
    tokens, cells = operand(matmuls[0]), int(spec.inputs["visual"].shape[1])
    others = int(spec.outputs["memory_v0"].shape[2]) - cells
    basis = np.linalg.qr(span.T)[0].astype(np.float32)  # (width, rank), orthonormal
    size = basis.shape[1] + 1

    mean = add_node(graph, "ReduceMean", "basis:mean", tokens, np.array([1]))
    # At a token's length, since the matmuls quantize all their rows with one scale.
    length = add_node(graph, "ReduceL2", "basis:length", mean, np.array([2]))
    length = add_node(graph, "Max", "basis:positive", length, np.array(1e-3, np.float32))
    rows = add_node(graph, "Concat", "basis", add_node(graph, "Mul", "basis:long", length, basis.T), mean, axis=1)
    heads, _, head_size = spec.outputs["memory_v0"].shape[1:]
    for node in matmuls:
        node.replace_input_with(0, rows)
        (joined,) = node.outputs[0].consumers()  # with the other keys
        (into_heads,) = joined.outputs[0].consumers()
        shape = np.array([-1, size + others, 2 * heads, head_size])
        into_heads.replace_input_with(1, add_constant(graph, f"{into_heads.name}:shape", shape))

    centred = add_node(graph, "Sub", "basis:centred", tokens, mean)
    shares = add_node(graph, "Div", "basis:shares", add_node(graph, "MatMul", "basis:along", centred, basis), length)
    shares = add_node(graph, "Transpose", "basis:rows", shares, perm=[0, 2, 1])
    padded = add_node(graph, "Pad", "basis:padded", shares, np.array([0, 0, 0, 0, 1 + others, others]))
    fixed = np.zeros((size + others, cells + others), np.float32)
    fixed[size - 1, :cells], fixed[size:, cells:] = 1, np.eye(others)
    coefficients = add_node(graph, "Add", COEFFICIENTS, padded, fixed)
    coefficients.dtype = ir.DataType.FLOAT
    graph.outputs.append(coefficients)

    for node in graph:
        for output in node.outputs:
            output.shape = None
    outputs = _with_keys(spec.outputs, size + others) | {COEFFICIENTS: TensorSpec("float32", ("batch", *fixed.shape))}
    return replace(spec, outputs=outputs)


def attend_through_basis(graph: ir.Graph, spec: StageSpec, memory: StageSpec) -> StageSpec:
    """Makes a step read the K/V of a `memory` stage that `project_onto_basis` has changed. Returns its spec."""
    size, keys = (int(length) for length in memory.outputs[COEFFICIENTS].shape[1:])
    heads = int(spec.inputs["memory_v0"].shape[1])
    coefficients = ir.val(COEFFICIENTS, ir.DataType.FLOAT, ir.Shape(["batch", size, keys]))
    transposed = add_node(graph, "Transpose", "basis:columns", coefficients, perm=[0, 2, 1])

    def times(value: ir.Value, matrix: ir.Value, inputs: int, outputs: int) -> ir.Value:
        """The heads are stacked as rows, so that one matmul serves them all."""
        stacked = add_node(graph, "Reshape", f"{value.name}:stacked", value, np.array([0, -1, inputs]))
        product = add_node(graph, "MatMul", f"{value.name}:product", stacked, matrix)
        return add_node(graph, "Reshape", f"{value.name}:heads", product, np.array([0, heads, -1, outputs]))

    for value in [value for value in graph.inputs if str(value.name).startswith(("memory_k", "memory_v"))]:
        (matmul,), value.shape = value.consumers(), None
        if str(value.name).startswith("memory_v"):
            matmul.replace_input_with(0, times(operand(matmul), transposed, keys, size))
        else:
            scores, uses = matmul.outputs[0], list(matmul.outputs[0].uses())
            expanded = times(scores, coefficients, size, keys)
            for node, index in uses:
                node.replace_input_with(index, expanded)
    graph.inputs.append(coefficients)
    return replace(spec, inputs=_with_keys(spec.inputs, size) | {COEFFICIENTS: memory.outputs[COEFFICIENTS]})


def _with_keys(tensors: dict[str, TensorSpec], keys: int) -> dict[str, TensorSpec]:
    """Returns the tensors, with that many keys in each cross-attention K and V."""
    changed = {}
    for name, spec in tensors.items():
        if name.startswith("memory_k"):
            changed[name] = replace(spec, shape=(*spec.shape[:3], keys))
        elif name.startswith("memory_v"):
            changed[name] = replace(spec, shape=(*spec.shape[:2], keys, spec.shape[3]))
    return tensors | changed
