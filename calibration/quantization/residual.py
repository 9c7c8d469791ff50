"""A rewrite of the early residual stream that changes nothing in float, and much in int8 on a CPU.

ONNX Runtime rounds both terms of a residual sum to 8 bits before adding, and in the first stage they
are large and nearly cancel. So the sum moves inside the block's last convolution, which adds in 32 bits.
Each block's output can then be equalised too, since only convolutions read it.
"""

import numpy as np
import onnx_ir as ir

from .config import QuantizationConfig
from .graphs import add_node, enclosing_module, module_of, operand, producer
from .weights import Convolution, Ranges, channel_scale, lookup

Convolutions = dict[ir.Node, Convolution]


def fold_sums(
    graph: ir.Graph, backbone: str, convolutions: Convolutions, config: QuantizationConfig, ranges: Ranges
) -> None:
    """Moves the first residual sums of the module `backbone` into convolutions. Updates `convolutions` and `ranges`.

    Call it after `equalise`. It applies to bottleneck blocks, whose last convolution is 1x1 like a shortcut.
    """
    blocks = [f"{backbone}.stages.0.*"]  # in later stages it costs more and gains nothing
    sums = [node for node in graph if node.op_type == "Add" and enclosing_module(node, blocks) == module_of(node)]
    scales: dict[ir.Value, np.ndarray] = {}  # what each equalised block output has been divided by
    for node in sums:
        main = producer(operand(node))
        if convolutions[main].weight.shape[2] != 1:
            continue
        source, shortcut = _shortcut(node, convolutions, config, scales)
        # Joined maps share one range, so the branch's is stretched to the shortcut's.
        ours, inner, (_, top) = convolutions[main], operand(main), lookup(source, ranges)
        middle = producer(operand(producer(inner)))  # through its ReLU
        stretch = np.full(len(ours.mean), 1 / top, np.float32)
        convolutions[middle].shrink_outputs(stretch)
        ours.expect_shrunk(stretch)
        ranges[str(inner.name)] = (0.0, float(top))

        main.replace_input_with(0, add_node(graph, "Concat", f"{main.name}:both", inner, source, axis=1, before=main))
        weight, mean = np.concatenate([ours.weight, shortcut.weight], 1), np.concatenate([ours.mean, shortcut.mean])
        convolutions[main] = Convolution(weight, ours.bias + shortcut.bias, mean)
        output = node.outputs[0].consumers()[0].outputs[0]
        node.outputs[0].replace_all_uses_with(main.outputs[0])
        graph.remove(node, safe=True)

        if all(reader.op_type in ("Conv", "Add") for reader in output.consumers()):
            scales[output] = channel_scale(lookup(output, config.peaks))
            convolutions[main].shrink_outputs(scales[output])
            for reader in set(output.consumers()) & set(convolutions):
                convolutions[reader].expect_shrunk(scales[output])
            ranges[str(output.name)] = (0.0, 1.0)


def _shortcut(
    node: ir.Node, convolutions: Convolutions, config: QuantizationConfig, scales: dict[ir.Value, np.ndarray]
) -> tuple[ir.Value, Convolution]:
    """Returns the map that a sum's shortcut reads, and the 1x1 convolution that it applies."""
    source = operand(node, 1)
    projection = producer(source)
    if projection not in convolutions:
        mean = lookup(source, config.means)
        identity = Convolution(np.eye(len(mean), dtype=np.float32)[..., None, None], 0 * mean, mean)
        identity.expect_shrunk(scales.get(source, np.ones_like(mean)))
        return source, identity
    return operand(projection), convolutions.pop(projection)
