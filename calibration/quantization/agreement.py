"""How closely one precision of a model follows another."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ...engine.decoding.decoder import TokenSequence
from ...engine.decoding.search import DecodingParams
from ...engine.runtime.pipeline import Pipeline
from ...engine.runtime.task import ModelOutput


@dataclass(frozen=True)
class Match:
    """The result of comparing a quantized model with fp32."""

    share: float  # of decisions that are the same
    error: float  # ranks causes where the share is too coarse
    expected: float = 1.0  # the share if each frame's error met each frame's margin: it owes less to luck
    offsets: tuple[float, ...] = ()  # added to the tested grade logits first
    finding_offsets: tuple[float, ...] = ()
    findings: float | None = None  # the expected share of frames that keep all their findings, where there are any

    @property
    def score(self) -> float:
        """The figure that the accuracy gate judges."""
        return min(self.share, self.expected, 1 if self.findings is None else self.findings)


@dataclass(frozen=True)
class Reference:
    """Some model inputs, and the fp32 model's output for each."""

    inputs: Sequence[Any]
    outputs: Sequence[ModelOutput]

    @classmethod
    def record(cls, pipeline: Pipeline, inputs: Sequence[Any]) -> "Reference":
        """Runs the fp32 `pipeline` on the model inputs, and returns them with its outputs."""
        return cls(inputs, _run(pipeline, inputs))

    def first(self, count: int) -> "Reference":
        """Returns the reference of the first `count` frames."""
        return Reference(self.inputs[:count], self.outputs[:count])


def next_token_agreement(reference: Reference, tested: Pipeline) -> Match:
    """Returns the share of next tokens that `tested` picks as the reference did, with teacher forcing.

    Its decoders get the reference's stage inputs. The forced prefix is no choice, and does not count.
    """
    same, errors = [], []
    for output in reference.outputs:
        for sequence in output.sequences:
            rows = tested.decoder(sequence.decoder).score(sequence, sequence.tokens)
            for scores, token in list(zip(rows, sequence.tokens, strict=True))[len(sequence.prefix) :]:
                same.append(scores.argmax() == token)
                errors.append(-scores[token])
    if not same:
        return Match(share=1.0, error=0.0)
    return Match(share=float(np.mean(same)), error=float(np.mean(errors)))


def caption_agreement(reference: Reference, tested: Pipeline) -> float:
    """Returns the share of frames on which the whole of `tested` writes exactly the reference's tokens."""
    pairs = zip(_run(tested, reference.inputs), reference.outputs, strict=True)
    return float(np.mean([ours.tokens == theirs.tokens for ours, theirs in pairs]))


def _run(pipeline: Pipeline, inputs: Sequence[Any]) -> list[ModelOutput]:
    """Returns each input's output, with its decoders' inputs copied before other frames take their batch slots."""
    params = DecodingParams(pipeline.manifest.decoding.max_tokens, drafts=True)
    batch, outputs = pipeline.backend.rows, []
    for start in range(0, len(inputs), batch):
        for output in pipeline.infer(inputs[start : start + batch], params, check_suitability=False):
            outputs.append(replace(output, sequences=[_with_copied_inputs(sequence) for sequence in output.sequences]))
    return outputs


def _with_copied_inputs(sequence: TokenSequence) -> TokenSequence:
    return replace(sequence, inputs={name: np.array(value) for name, value in sequence.inputs.items()})
