"""Golden cases: synthetic inputs stored in a bundle with what it must make of them on any machine."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import accumulate, cycle, islice, pairwise
from pathlib import Path
from typing import Any

import cv2
import msgspec
import numpy as np

from ..decoding.decoder import TokenSequence
from ..decoding.search import DecodingParams, check_finite
from ..errors import ModelError
from ..frames import read_frame
from ..runtime.pipeline import Pipeline
from ..runtime.task import Task
from ..settings import Settings
from .manifest import Bundle

GOLDEN = "golden.json"
# How far a grade's probability or a cell of the heat map or mask may move, and the log-probability of a recorded token
# (as a share of it, below -1: the forced prefix is never trained, so its scores are low and loose).
TOLERANCE = {"fp32": (0.01, 0.02), "fp16": (0.05, 0.15), "int8": (0.1, 0.4)}
_TOKENS = 40  # enough to reach a caption's position
_SEARCHED_TOKENS = 24  # more than one step can take


class Case(Settings, frozen=True):
    file: str
    probabilities: list[float]
    heat: list[float]
    tokens: list[int]
    log_probabilities: list[float]
    lengths: list[int] | None = None  # of each decoder's part of the tokens; None for one


def write_cases(folder: Path, frames: Sequence[np.ndarray], pipeline: Pipeline) -> None:
    """Stores synthetic frames with the pipeline's outputs for them."""
    cases = []
    for index, frame in enumerate(frames):
        file, model_input = f"golden-{index}.png", pipeline.probe(frame)
        (folder / file).write_bytes(cv2.imencode(".png", frame[..., ::-1])[1].tobytes())
        (output,) = pipeline.infer([model_input], _search(pipeline))
        probabilities, heat = (values.tolist() for values in pipeline.evidence(range(1)))
        lengths = [len(sequence.tokens) for sequence in output.sequences]
        case = Case(file, probabilities, heat, output.tokens, [], lengths)
        cases.append(msgspec.structs.replace(case, log_probabilities=_scores(pipeline, model_input, case)))
    (folder / GOLDEN).write_bytes(msgspec.json.encode(cases))


def read_cases(bundle: Bundle) -> list[tuple[np.ndarray, Case]]:
    cases = msgspec.json.decode(bundle.path(GOLDEN).read_bytes(), type=list[Case])
    return [(read_frame(bundle.path(case.file)), case) for case in cases]


def _search(pipeline: Pipeline) -> DecodingParams:
    return DecodingParams(min(_TOKENS, pipeline.manifest.decoding.max_tokens))


def _scores(pipeline: Pipeline, model_input: Any, case: Case) -> list[float]:
    """The recorded tokens' log-probabilities, for the frame in the first row.

    The recorded map and grade go on, since a cell on the threshold would change the regions.
    """
    pipeline.impose(range(1), np.array(case.probabilities), np.array(case.heat))
    spans, scores = pairwise(accumulate(case.lengths or [len(case.tokens)], initial=0)), []
    for sequences in pipeline.coroutine(Task(model_input, _search(pipeline), check_suitability=False), range(1)):
        for sequence in sequences:
            sequence.tokens = case.tokens[slice(*next(spans))]
            rows = pipeline.decoder(sequence.decoder).score(sequence, sequence.tokens)
            scores += [float(row[token]) for row, token in zip(rows, sequence.tokens, strict=True)]
    return scores


def verify(bundle: Bundle, pipeline: Pipeline) -> int:
    """Replays the cases on an idle pipeline and returns their number. A wrong answer raises `ModelError`.

    Outputs are compared by value, so that a near-tie which falls the other way on another machine is no fault.
    """
    cases = read_cases(bundle)
    for frame, case in cases:
        model_input = pipeline.probe(frame)
        pipeline.encode([model_input], range(1), pipeline.frame_stages[:1])
        _check_evidence(pipeline, case, range(1))
        scores, recorded = _scores(pipeline, model_input, case), np.array(case.log_probabilities)
        _require(pipeline, case, "token score", (np.abs(scores - recorded) / np.maximum(-recorded, 1)).max())
    if pipeline.backend.asynchronous:
        _check_searches(pipeline, cases)
    return len(cases)


def _check_searches(pipeline: Pipeline, cases: list[tuple[np.ndarray, Case]]) -> None:
    """Runs what a GPU does under traffic and teacher forcing does not: other rows and threads, drafts and beams.

    Each search is held to teacher forcing on the same back end, which has just been held to the recorded scores.
    """
    decoding = pipeline.manifest.decoding
    greedy = DecodingParams(min(_SEARCHED_TOKENS, decoding.max_tokens))
    drafted = replace(greedy, drafts=True)
    batches = [[drafted], [greedy, drafted, greedy]]
    for beams in pipeline.backend.beams or [max(decoding.beams, 2)]:
        if beams > 1:
            batches.append([replace(greedy, beams=beams)] * 2)
    for batch in batches:
        chosen = list(islice(cycle(cases), len(batch)))
        tasks = [
            Task(pipeline.probe(frame), p, check_suitability=False) for (frame, _), p in zip(chosen, batch, strict=True)
        ]
        with ThreadPoolExecutor(1, "lesioncap-check") as other_thread:
            other_thread.submit(pipeline.scheduler.complete, pipeline, tasks).result()
        for index, (task, (_, case)) in enumerate(zip(tasks, chosen, strict=True)):
            sequences = task.result().sequences
            _check_evidence(pipeline, case, range(index, index + 1))
            for sequence in sequences:
                what = "greedy search" if sequence.params.beams == 1 else "beam search"
                _require(pipeline, case, what, _search_error(pipeline, sequence))


def _search_error(pipeline: Pipeline, sequence: TokenSequence) -> float:
    """How far greedy search's worst token falls short of the best, or how wrong beam search's own score is."""
    tokens, forced = sequence.tokens, len(sequence.prefix)
    if tokens[:forced] != list(sequence.prefix[: len(tokens)]):
        return len(tokens)
    scores = np.stack(list(pipeline.decoder(sequence.decoder).score(sequence, tokens)))[forced:]
    own = scores[np.arange(len(scores)), tokens[forced:]]
    if sequence.log_probability is None:
        return float((scores.max(1) - own).max(initial=0))
    return float(abs(own.sum() - sequence.log_probability) / max(-own.sum(), 1))


def _check_evidence(pipeline: Pipeline, case: Case, row: range) -> None:
    probabilities, heat = pipeline.evidence(row)
    _require(pipeline, case, "grade probability", np.abs(probabilities - case.probabilities).max(initial=0))
    if _decisions(pipeline, probabilities) == _decisions(pipeline, np.array(case.probabilities)):
        _require(pipeline, case, "map", np.abs(heat - case.heat).mean())


def _decisions(pipeline: Pipeline, probabilities: np.ndarray) -> tuple[list[int], list[bool]]:
    """The likeliest grade, if there are grades, and which further probabilities pass a half. Maps follow them."""
    grades, others = np.split(probabilities, [len(pipeline.manifest.labels)])
    return np.argsort(-grades)[:1].tolist(), (others > 0.5).tolist()


def _require(pipeline: Pipeline, case: Case, what: str, error: float) -> None:
    backend, stored = pipeline.backend, pipeline.manifest.precision
    if what in ("grade probability", "map"):
        limit = max(TOLERANCE[backend.precision][0], TOLERANCE[stored][0])
    else:
        limit = max(TOLERANCE[backend.step_precision][1], TOLERANCE[stored][1])
    check_finite(np.asarray(error))
    if error > limit:
        raise ModelError(
            f"{pipeline.manifest.name} gives wrong answers with {pipeline.backend.name} on this machine: "
            f"the {what} of {case.file} is off by {error:.3f}, and {limit} is allowed."
        )
