"""A CPU-only edit of the decode step. A GPU wants fixed shapes; a CPU would rather read fewer bytes."""

import numpy as np
import onnx_ir as ir

from .graphs import add_node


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
