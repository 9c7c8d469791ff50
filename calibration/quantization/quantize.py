"""A float bundle and a quantization config to an int8 bundle for the CPU."""

from collections.abc import Iterable
from pathlib import Path

import msgspec
import numpy as np
import onnx_ir as ir
from safetensors import safe_open

from ...engine.backends.onnxruntime import OrtBackend
from ...engine.bundle import golden
from ...engine.bundle.manifest import CALIBRATION, WEIGHTS, Bundle, seal
from ...engine.errors import ModelError
from ...engine.families import registry as pipelines
from ...engine.runtime.pipeline import Pipeline
from ..families.registry import CALIBRATION_FAMILIES
from .attention import COEFFICIENTS, attend_through_basis, project_onto_basis, skip_padding, skip_unused_slots
from .config import QuantizationConfig, QuantizedModules
from .convolutions import backbone_part, quantize_backbone
from .graphs import enclosing_module, save
from .matmul import matmul_part, quantize_matmuls, store_embedding_in_fp16


def stage_modules(bundle: Bundle, stage: str) -> QuantizedModules:
    """Returns the modules that the bundle's family quantizes in a stage, which may be none."""
    return CALIBRATION_FAMILIES[bundle.manifest.family].quantized.get(stage, QuantizedModules())


def check_modules(bundle: Bundle) -> None:
    """Raises a ModelError unless the bundle has every stage and module that its family quantizes.

    Otherwise a renamed module would stay in float, in a bundle labelled int8.
    """
    for stage, modules in CALIBRATION_FAMILIES[bundle.manifest.family].quantized.items():
        graph = load_stage(bundle, stage).graph if stage in bundle.manifest.stages else ()
        wanted = [
            (modules.backbone, "Conv"),
            *((module, "MatMul") for module in (*modules.matmuls, *modules.per_channel)),
            (modules.embedding, "Gather"),
            (modules.text_encoder.module if modules.text_encoder else None, "MatMul"),
        ]
        for module, op_type in wanted:
            if module and not any(node.op_type == op_type and enclosing_module(node, [module]) for node in graph):
                raise ModelError(
                    f"{bundle.folder} has no {op_type} of `{module}` in a `{stage}` stage, where a "
                    f"{bundle.manifest.family} model is quantized; export it again."
                )


def quantized_parts(bundle: Bundle, stages: Iterable[str]) -> list[str]:
    """Returns the parts of these stages that can each stay in float, in the order that they run."""
    parts = []
    for stage in stages:
        modules = stage_modules(bundle, stage)
        for node in load_stage(bundle, stage).graph:
            part = backbone_part(node, modules.backbone) if modules.backbone else None
            parts.append(part or matmul_part(node, modules))
    return [part for part in dict.fromkeys(parts) if part]


def write_int8(source: Bundle, config: QuantizationConfig, folder: Path) -> Bundle:
    """Fills `folder` with the int8 bundle and returns it. It has the source's golden answers until `record_golden`."""
    stages = dict(source.manifest.stages)
    source.copy_files(folder, without=(WEIGHTS, *(stage.file for stage in stages.values())))
    for name, stage in source.manifest.stages.items():
        model, modules = load_stage(source, name), stage_modules(source, name)
        if modules.backbone:
            quantize_backbone(model.graph, modules.backbone, config)
        if modules.visual_tokens and _has_low_rank_tokens(source):
            with safe_open(source.path(WEIGHTS), "np") as file:
                span = modules.visual_tokens.span(lambda key: file.get_tensor(key).astype(np.float32))
            stages[name] = project_onto_basis(model.graph, stage, modules.visual_tokens.module, span)
        if name == "step" and "memory" in stages and COEFFICIENTS in stages["memory"].outputs:
            stages[name] = attend_through_basis(model.graph, stage, stages["memory"])
        if stage.in_place:
            skip_unused_slots(model.graph)
        if modules.embedding:
            store_embedding_in_fp16(model.graph, modules.embedding)
        quantize_matmuls(model.graph, modules, config.float_parts, bits=4 if config.int4_step and name == "step" else 8)
        if modules.text_encoder:
            skip_padding(model.graph, modules.text_encoder)
        save(model, folder / stage.file)
    config.write(folder / CALIBRATION)
    manifest = msgspec.structs.replace(source.manifest, precision="int8", stages=stages, int8_may_saturate=False)
    return seal(folder, manifest)


def _has_low_rank_tokens(bundle: Bundle) -> bool:
    """Returns whether the fusion's rank is low enough, beside the number of visual tokens, to save any work."""
    return bool(0 < bundle.manifest.model.get("fusion_rank", 0) <= bundle.manifest.preprocessing.grid**2 / 3)


def record_golden(bundle: Bundle) -> Bundle:
    """Stores an int8 bundle's own golden answers, so that the check tells a wrong machine from mere rounding."""
    frames = [frame for frame, _ in golden.read_cases(bundle)]
    golden.write_cases(bundle.folder, frames, open_pipeline(bundle))
    return seal(bundle.folder, bundle.manifest)


def open_pipeline(bundle: Bundle) -> Pipeline:
    """Returns the bundle's pipeline in ONNX Runtime on the CPU, with no fitted suitability check."""
    return pipelines.open_pipeline(bundle, OrtBackend(bundle))


def load_stage(bundle: Bundle, stage: str) -> ir.Model:
    """Returns a stage's ONNX model. Its weights are read when they are used."""
    return ir.load(bundle.path(bundle.manifest.stages[stage].file))
