"""The pseudo-caption round: the model captions the frames that have none, and keeps those it is sure of."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from tqdm import tqdm

from ...calibration.dataset import Sample
from ...calibration.evaluation.text_metrics import cider
from ...engine.decoding.search import DecodingParams
from ...engine.families.colitis.text.descriptions import grade_prefix
from ...engine.runtime.pipeline import Pipeline
from ..recipes.fields import PseudoRound

_REFERENCES = 50  # captions of a grade to score against; CIDEr's cost grows with them


def pseudo_captions(pipeline: Pipeline, samples: Sequence[Sample], settings: PseudoRound) -> dict[int, str]:
    """Returns model-written captions by index into `samples`, without those whose grade is not the frame's label."""
    manifest = pipeline.manifest
    given: dict[int, list[str]] = {}
    for sample in samples:
        if sample.caption and sample.mes:
            given.setdefault(int(sample.target(manifest.labels).argmax()), []).append(sample.caption)
    candidates = []
    for index, sample in enumerate(tqdm(samples, "pseudo-captions", unit="frame", disable=None, leave=False)):
        if sample.caption:
            continue
        model_input = pipeline.prepare(sample.frame(pipeline.options))
        (reading,) = pipeline.infer([model_input], DecodingParams(manifest.decoding.max_tokens))
        grade, tokens = int(reading.outputs["grade_logits"].argmax()), reading.sequences[0].tokens
        ended = tokens[-1] == manifest.decoding.end
        if grade not in given or not ended or (sample.mes and not sample.target(manifest.labels)[grade]):
            continue
        forced = len(pipeline.tokenizer.encode(grade_prefix(manifest.labels[grade]), add_special_tokens=False))
        rows = pipeline.decoder().score(reading.sequences[0], tokens)
        scores = [row[token] for row, token in zip(rows, tokens, strict=True)][forced:]
        if np.exp(np.mean(scores)) >= settings.min_confidence:
            candidates.append((index, pipeline.tokenizer.decode(tokens[forced:]).strip(), given[grade][:_REFERENCES]))
    if not candidates:
        return {}
    indices, texts, references = zip(*candidates, strict=True)
    scored = zip(indices, texts, cider(texts, references), strict=True)
    return {index: text for index, text, score in scored if text and score >= settings.min_cider}


def with_captions(samples: Sequence[Sample], captions: dict[int, str]) -> list[Sample]:
    return [replace(s, caption=captions[i]) if i in captions else s for i, s in enumerate(samples)]
