"""The pseudo-caption round: the model captions the frames that have none, and keeps those it is sure of."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from tqdm import tqdm

from ..calibration.dataset import Sample
from ..calibration.text_metrics import cider
from ..engine.frames import read_frame
from ..engine.golden import follow
from ..engine.lux import LuxPipeline, grade_prefix
from ..engine.preprocess import prepare
from ..engine.search import END, Search
from .recipe import PseudoRound

_REFERENCES = 50  # captions of a grade to score against; CIDEr's cost grows with them


def pseudo_captions(pipeline: LuxPipeline, samples: Sequence[Sample], settings: PseudoRound) -> dict[int, str]:
    """Model-written captions by index into `samples`. One whose grade is not the frame's label is dropped."""
    manifest = pipeline.manifest
    given: dict[int, list[str]] = {}
    for sample in samples:
        if sample.caption and sample.mes:
            given.setdefault(int(sample.target(manifest.labels).argmax()), []).append(sample.caption)
    candidates = []
    for index, sample in enumerate(tqdm(samples, "pseudo-captions", unit="frame", disable=None, leave=False)):
        if sample.caption:
            continue
        view = prepare(read_frame(sample.file), manifest.preprocessing)
        (reading,) = pipeline.read([view], Search(manifest.decoding.max_tokens))
        grade, tokens = int(reading.grade_logits.argmax()), reading.decoded.tokens
        if grade not in given or tokens[-1] != END or (sample.mes and not sample.target(manifest.labels)[grade]):
            continue
        forced = len(pipeline.tokenizer.encode(grade_prefix(manifest.labels[grade]), add_special_tokens=False))
        scores = [row[token] for row, token in zip(follow(pipeline, tokens), tokens, strict=True)][forced:]
        if np.exp(np.mean(scores)) >= settings.min_confidence:
            candidates.append((index, pipeline.tokenizer.decode(tokens[forced:]).strip(), given[grade][:_REFERENCES]))
    if not candidates:
        return {}
    indices, texts, references = zip(*candidates, strict=True)
    scored = zip(indices, texts, cider(texts, references), strict=True)
    return {index: text for index, text, score in scored if text and score >= settings.min_cider}


def with_captions(samples: Sequence[Sample], captions: dict[int, str]) -> list[Sample]:
    return [replace(s, caption=captions[i]) if i in captions else s for i, s in enumerate(samples)]
