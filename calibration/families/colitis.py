"""The LUX and dual-branch families."""

from collections.abc import Callable
from dataclasses import replace
from operator import attrgetter

import numpy as np

from ...engine.families.colitis.dual import REFINER
from ...engine.runtime.pipeline import Pipeline
from ..evaluation.colitis import check_grades, evaluate_colitis, evaluate_dual
from ..quantization.agreement import Match, Reference
from ..quantization.config import QuantizedModules, TextEncoder, VisualTokens, decode_step
from .base import AgreementMetric, Family

_ROW = range(1)


def grade_agreement(reference: Reference, tested: Pipeline) -> Match:
    """Returns the share of the reference's frames on which `tested` gives the same grade, and the same findings.

    The median error of each logit is cancelled first, and returned as the offsets that the bundle is to add.
    """
    heads = [name for name in ("grade_logits", "finding_logits") if name in reference.outputs[0].outputs]
    found: dict[str, list[np.ndarray]] = {name: [] for name in heads}
    for model_input in reference.inputs:
        tested.encode([model_input], _ROW, ("encoder",))
        for name in heads:
            found[name].append(tested.frames.read(name, _ROW).ravel())
    exact = {name: np.stack([output.outputs[name].ravel() for output in reference.outputs]) for name in heads}
    match = _same_grades(exact["grade_logits"], np.stack(found["grade_logits"]))
    if "finding_logits" not in heads:
        return match
    errors = np.stack(found["finding_logits"]) - exact["finding_logits"]
    offsets = -np.median(errors, 0)
    errors += offsets
    # The decoder reads only which logits are positive. [i, j] is frame i with frame j's error.
    kept = ((exact["finding_logits"][:, None] + errors > 0) == (exact["finding_logits"][:, None] > 0)).all(2)
    error = match.error + float(np.abs(errors).mean())
    return replace(match, findings=float(kept.mean()), error=error, finding_offsets=tuple(offsets.tolist()))


def _same_grades(exact: np.ndarray, logits: np.ndarray) -> Match:
    errors = logits - exact
    errors -= errors.mean(1, keepdims=True)
    offsets = -np.median(errors, 0)
    errors += offsets
    kept = (exact[:, None] + errors).argmax(2) == exact.argmax(1)[:, None]  # [i, j]: frame i with frame j's error
    return Match(
        share=float(kept.diagonal().mean()),
        error=float(np.abs(errors).mean()),
        expected=float(kept.mean()),
        offsets=tuple(offsets.tolist()),
    )


def _text_memory(prefix: str, tokens: str) -> QuantizedModules:
    """Returns the modules of a stage that encodes the input `tokens`, and makes a decoder's cross-attention K/V."""
    return QuantizedModules(
        matmuls=(f"{prefix}reader.layers.*", f"{prefix}decoder.layers.*"),
        per_channel=(f"{prefix}decoder.layers.*.visual_kv",),
        embedding=f"{prefix}decoder.embedding",
        text_encoder=TextEncoder(f"{prefix}reader", tokens),
    )


def _lux_span(weight: Callable[[str], np.ndarray]) -> np.ndarray:
    """RMSNorm only rescales each token before its gain, and the findings' codes are the same for all."""
    return weight("encoder.fusion.1.weight").T * weight("visual_norm.weight")


LUX = Family(
    subject="mucosa",
    agreement=AgreementMetric("grades and findings", "grade", 0.97, grade_agreement),
    quantized={
        "encoder": QuantizedModules(backbone="encoder.backbone", matmuls=("encoder.fusion",)),
        "memory": QuantizedModules(
            matmuls=("decoder.layers.*",),
            per_channel=("decoder.layers.*.visual_kv",),
            visual_tokens=VisualTokens("decoder.layers.*.visual_kv", _lux_span),
        ),
        "step": decode_step("decoder"),
    },
    evaluate=evaluate_colitis,
    check_labels=check_grades,
    sharpness=attrgetter("sharpness"),
)

DUAL = replace(
    LUX,
    quantized={
        "encoder": QuantizedModules(backbone="encoder.backbone"),
        "features": QuantizedModules(backbone="features.backbone", matmuls=("features.fusion",)),
        "memory": _text_memory("", "prompt"),
        "step": decode_step("decoder"),
        f"{REFINER}memory": _text_memory("refiner.", "text"),
        f"{REFINER}step": decode_step("refiner.decoder"),
    },
    evaluate=evaluate_dual,
)
