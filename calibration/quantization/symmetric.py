"""The first stage's backbone as TensorRT takes int8: symmetric Q/DQ pairs before each convolution."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from ...engine.bundle.manifest import CALIBRATION, Bundle
from ...engine.errors import InputError, ModelError
from .config import QuantizationConfig, SymmetricConfig
from .convolutions import backbone_part, quantized_nodes, shift_logits
from .graphs import add_constant, add_node, operand, save
from .quantize import load_stage, stage_modules
from .weights import LEAST_SCALE, equalise, is_convolution, lookup, read_convolutions


def has_backbone(bundle: Bundle) -> bool:
    """Returns whether the bundle's first stage has a ResNet backbone, and so a symmetric form."""
    return stage_modules(bundle, _first_stage(bundle)).backbone is not None


def symmetric_parts(bundle: Bundle) -> list[str]:
    """Returns the stem and the residual blocks, which can each stay in float. This form never quantizes CBAM."""
    backbone, graph = _backbone(bundle), load_stage(bundle, _first_stage(bundle)).graph
    parts = dict.fromkeys(backbone_part(node, backbone) for node in graph if is_convolution(node))
    return [part for part in parts if part]


def require_symmetric(bundle: Bundle) -> SymmetricConfig:
    """Returns the symmetric form's settings if it passed the accuracy gate, and otherwise raises with the reason."""
    bundle.require_float()
    _backbone(bundle)
    calibrated = CALIBRATION in bundle.manifest.files
    symmetric = QuantizationConfig.read(bundle.path(CALIBRATION)).symmetric if calibrated else None
    if symmetric is None:
        raise ModelError(
            f"The accuracy of TensorRT's int8 form has not been measured for {bundle.manifest.name}; run `lesioncap "
            "calibrate --keep-float` on the fp32 bundle and build its output, or build in fp16."
        )
    if not symmetric.passed:
        raise ModelError(
            f"Even with half of its blocks in float, TensorRT's int8 form of {bundle.manifest.name} agrees with "
            f"fp32 on {min(symmetric.agreement, symmetric.expected_agreement):.1%} of frames, "
            f"where {symmetric.required:.0%} is required; build it in fp16."
        )
    return symmetric


def write_symmetric_encoder(bundle: Bundle, target: Path) -> None:
    """Writes a float bundle's first stage to the file `target`, in the form that passed the accuracy gate."""
    symmetric, config = require_symmetric(bundle), QuantizationConfig.read(bundle.path(CALIBRATION))
    model = symmetric_stage(bundle, config, symmetric.float_parts)
    shift_logits(model.graph, symmetric.logit_offsets, symmetric.finding_offsets)
    save(model, target)


def symmetric_stage(bundle: Bundle, config: QuantizationConfig, float_parts: Sequence[str]) -> ir.Model:
    """Returns a float bundle's first stage with Q/DQ pairs from the config's ranges, except in `float_parts`."""
    model = load_stage(bundle, _first_stage(bundle))
    graph = model.graph
    dtype = np.float16 if bundle.manifest.precision == "fp16" else np.float32
    convolutions = read_convolutions(graph, config)
    ranges = equalise(convolutions, config)
    for node, convolution in convolutions.items():
        convolution.write(graph, node, dtype)
    pairs: dict[ir.Value | None, ir.Value] = {}

    def pair(value: ir.Value | np.ndarray, name: str, scale: np.ndarray, **axis: Any) -> ir.Value:
        parameters = (scale.astype(dtype), np.zeros(scale.shape, np.int8))
        code = add_node(graph, "QuantizeLinear", f"{name}:Q", value, *parameters, **axis)
        return add_node(graph, "DequantizeLinear", f"{name}:DQ", code, *parameters, **axis)

    for node in quantized_nodes(graph, _backbone(bundle), float_parts):
        if node in convolutions:
            source = operand(node)
            if source not in pairs:
                step = np.array(max(float(np.abs(lookup(source, ranges)).max()) / 127, LEAST_SCALE))
                pairs[source] = pair(source, str(source.name), step)
            codes, scale, bias = convolutions[node].quantized()
            weight = (codes * scale[:, None, None, None]).astype(dtype)  # TensorRT quantizes weights itself
            node.replace_input_with(0, pairs[source])
            node.replace_input_with(1, pair(weight, f"{node.name}:weight", scale, axis=0))
            node.replace_input_with(2, add_constant(graph, f"{node.name}:bias", bias.astype(dtype)))
        elif node.op_type == "Add" and node.inputs[1] in pairs:  # so that the sum fuses into its convolution
            node.replace_input_with(1, pairs[node.inputs[1]])
    return model


def _first_stage(bundle: Bundle) -> str:
    return next(iter(bundle.manifest.stages))


def _backbone(bundle: Bundle) -> str:
    backbone = stage_modules(bundle, _first_stage(bundle)).backbone
    if backbone is None:
        raise InputError(
            f"int8 engines are for a ResNet backbone, which {bundle.manifest.name} lacks; build it in fp16."
        )
    return backbone
