"""The accuracy gate: a quantized model must keep fp32's answers, with its most sensitive parts in float if need be."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from msgspec.structs import replace
from tqdm import tqdm

from ..engine.bundle.manifest import WEIGHTS, Bundle, seal
from ..engine.errors import ModelError
from ..engine.runtime.pipeline import Pipeline
from .families.registry import CALIBRATION_FAMILIES
from .quantization.agreement import Match, Reference, caption_agreement, next_token_agreement
from .quantization.config import Agreement, QuantizationConfig, SymmetricConfig
from .quantization.graphs import save
from .quantization.quantize import open_pipeline, quantized_parts, write_int8
from .quantization.symmetric import symmetric_parts, symmetric_stage

MIN_TOKEN_AGREEMENT = 0.99
MIN_INT4_AGREEMENT = 0.998  # int4 is a gain in speed alone, so it must cost next to nothing
_SENSITIVITY_FRAMES = 10

Measure = Callable[[Reference, Pipeline], Match]
Attempt = Callable[[Sequence[str], Reference], Match]  # measures a form with these parts in float


def fit_cpu_form(source: Bundle, config: QuantizationConfig, reference: Reference, int4: bool) -> QuantizationConfig:
    """Returns `config` with the float parts and logit offsets that pass the gate, and the agreement measured.

    With `int4`, the decode step's weights are tried at 4 bits first. Raises a ModelError if int8 cannot pass.
    """
    stages, metric = tuple(source.manifest.stages), CALIBRATION_FAMILIES[source.manifest.family].agreement
    config, first = pass_gate(source, config, reference, stages[:1], metric.measure, metric.minimum, metric.noun)

    decoders = tuple(name for name in stages if name.endswith(("memory", "step", "pick")))
    tokens = None
    if int4:
        candidate = replace(config, int4_step=True)
        with _cpu_trial(source, candidate, decoders) as tested:
            match = next_token_agreement(reference, tested)
        if match.share >= MIN_INT4_AGREEMENT:
            config, tokens = candidate, match
    if tokens is None:
        config, tokens = pass_gate(
            source, config, reference, decoders, next_token_agreement, MIN_TOKEN_AGREEMENT, "next tokens"
        )

    config = replace(config, logit_offsets=first.offsets, finding_offsets=first.finding_offsets)
    with _cpu_trial(source, config, stages) as tested:
        captions = caption_agreement(reference, tested)
    agreement = Agreement(len(reference.inputs), None, next_token=round(tokens.share, 4), caption=round(captions, 4))
    shares = {metric.stored_as: round(first.share, 4), "findings": first.findings and round(first.findings, 4)}
    return replace(config, agreement=replace(agreement, **shares))


def fit_symmetric_form(source: Bundle, config: QuantizationConfig, reference: Reference) -> SymmetricConfig:
    """Holds TensorRT's int8 backbone to the CPU form's gate, in ONNX Runtime. Returns the outcome, even a failure."""
    metric = CALIBRATION_FAMILIES[source.manifest.family].agreement

    def attempt(float_parts: Sequence[str], frames: Reference) -> Match:
        write = partial(_write_symmetric, config=config, float_parts=float_parts)
        with _trial(source, tuple(source.manifest.stages)[:1], write) as tested:
            return metric.measure(frames, tested)

    parts = symmetric_parts(source)
    float_parts, match = choose_float_parts(attempt, parts, reference, metric.minimum, f"{metric.noun} for TensorRT")
    return SymmetricConfig(
        passed=match.score >= metric.minimum,
        frames=len(reference.inputs),
        agreement=round(match.share, 4),
        expected_agreement=round(match.expected, 4),
        required=metric.minimum,
        float_parts=float_parts,
        logit_offsets=match.offsets,
        finding_offsets=match.finding_offsets,
    )


def pass_gate(
    source: Bundle,
    config: QuantizationConfig,
    reference: Reference,
    stages: Sequence[str],
    measure: Measure,
    minimum: float,
    noun: str,
) -> tuple[QuantizationConfig, Match]:
    """Returns `config` with enough of the stages' parts in float for the CPU form to reach `minimum`, and its match.

    Raises a ModelError, which calls what `measure` compares `noun`, if half of the parts are not enough.
    """

    def with_float(parts: Sequence[str]) -> QuantizationConfig:
        return replace(config, float_parts=(*config.float_parts, *parts))

    def attempt(float_parts: Sequence[str], frames: Reference) -> Match:
        with _cpu_trial(source, with_float(float_parts), stages) as tested:
            return measure(frames, tested)

    float_parts, match = choose_float_parts(attempt, quantized_parts(source, stages), reference, minimum, noun)
    if not match.score >= minimum:
        raise ModelError(
            f"Even with half of its layers in float, int8 keeps {match.score:.1%} of fp32's {noun}, "
            f"where {minimum:.0%} is required; nothing was written, so use the fp32 bundle."
        )
    return with_float(float_parts), match


def choose_float_parts(
    attempt: Attempt, parts: Sequence[str], reference: Reference, minimum: float, noun: str
) -> tuple[tuple[str, ...], Match]:
    """Leaves the most harmful `parts` in float, one more each try, until the score reaches `minimum` or half are.

    Returns the parts in float and the match of the last try. A part's harm is the error with it alone quantized.
    """
    float_parts: tuple[str, ...] = ()
    match = attempt(float_parts, reference)
    if match.score >= minimum:
        return float_parts, match
    few = reference.first(_SENSITIVITY_FRAMES)
    harm = {
        part: attempt([other for other in parts if other != part], few).error
        for part in tqdm(parts, f"sensitivity of {noun}", disable=None, leave=False)
    }
    worst_half = sorted(parts, key=lambda part: -harm[part])[: (len(parts) + 1) // 2]
    for part in tqdm(worst_half, "parts in float", disable=None, leave=False):
        float_parts = (*float_parts, part)
        match = attempt(float_parts, reference)
        if match.score >= minimum:
            break
    return float_parts, match


@contextmanager
def _trial(source: Bundle, stages: Sequence[str], write: Callable[[Bundle, Path], Bundle]) -> Iterator[Pipeline]:
    """Yields a pipeline of these stages alone, as `write` quantizes them into a temporary folder."""
    manifest = replace(source.manifest, stages={name: source.manifest.stages[name] for name in stages})
    with tempfile.TemporaryDirectory(prefix="lesioncap-", ignore_cleanup_errors=True) as folder:
        yield open_pipeline(write(Bundle(source.folder, manifest), Path(folder)))


@contextmanager
def _cpu_trial(source: Bundle, config: QuantizationConfig, stages: Sequence[str]) -> Iterator[Pipeline]:
    with _trial(source, stages, lambda bundle, folder: write_int8(bundle, config, folder)) as tested:
        yield tested


def _write_symmetric(source: Bundle, folder: Path, config: QuantizationConfig, float_parts: Sequence[str]) -> Bundle:
    """Fills `folder` with the symmetric form of a bundle that has only its first stage, and returns it."""
    (stage,) = source.manifest.stages.values()
    source.copy_files(folder, without=(WEIGHTS, stage.file))
    save(symmetric_stage(source, config, float_parts), folder / stage.file)
    return seal(folder, source.manifest)
