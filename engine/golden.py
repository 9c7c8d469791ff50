"""Golden cases: synthetic inputs stored in a bundle with what it must make of them on any machine."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import cv2
import msgspec
import numpy as np

from .bundle import Bundle
from .errors import ModelError
from .files import cache_folder
from .frames import read_frame
from .lux import LuxPipeline
from .machine import fingerprint
from .preprocess import prepare
from .search import Search, check_finite, log_softmax, rewind
from .settings import Settings

GOLDEN = "golden.json"
# How far a grade's probability or a cell's heat may move, and the log-probability of a recorded token
# (as a share of it, below -1: the forced prefix is never trained, so its scores are low and loose).
TOLERANCE = {"fp32": (0.01, 0.02), "fp16": (0.05, 0.15), "int8": (0.1, 0.4)}
_TOKENS = 40  # enough to reach a caption's position


class Case(Settings, frozen=True):
    file: str
    probabilities: list[float]
    heat: list[float]
    tokens: list[int]
    log_probabilities: list[float]


def write_cases(folder: Path, frames: Sequence[np.ndarray], pipeline: LuxPipeline) -> None:
    """Stores synthetic frames with the pipeline's outputs for them."""
    cases = []
    for index, frame in enumerate(frames):
        file = f"golden-{index}.png"
        (folder / file).write_bytes(cv2.imencode(".png", frame[..., ::-1])[1].tobytes())
        view = prepare(frame, pipeline.manifest.preprocessing)
        (reading,) = pipeline.read([view], Search(min(_TOKENS, pipeline.manifest.decoding.max_tokens)))
        tokens = reading.decoded.tokens
        scores = [float(row[token]) for row, token in zip(follow(pipeline, tokens), tokens, strict=True)]
        cases.append(Case(file, reading.probabilities.tolist(), reading.heat.tolist(), tokens, scores))
    (folder / GOLDEN).write_bytes(msgspec.json.encode(cases))


def read_cases(bundle: Bundle) -> list[tuple[np.ndarray, Case]]:
    cases = msgspec.json.decode(bundle.path(GOLDEN).read_bytes(), type=list[Case])
    return [(read_frame(bundle.path(case.file)), case) for case in cases]


def follow(pipeline: LuxPipeline, tokens: Sequence[int]) -> Iterator[np.ndarray]:
    """Leads the first row's decoder through the tokens, and yields its log-probabilities before each."""
    workspace, row = pipeline.workspace(), range(1)
    rewind(workspace, row)
    for slot, token in enumerate(tokens):
        workspace.write("slot", row, slot)
        workspace.run(("step",), row)
        yield log_softmax(workspace.read("logits", row)[0, 0])
        workspace.write("tokens", row, token)


def verify(bundle: Bundle, pipeline: LuxPipeline) -> int:
    """Replays the cases and returns their number, or raises.

    Outputs are compared by value, so that a near-tie which falls the other way on another machine is no fault.
    """
    workspace, cases = pipeline.workspace(), read_cases(bundle)
    vision, language = max(TOLERANCE[pipeline.backend.precision], TOLERANCE[bundle.manifest.precision])
    for frame, case in cases:
        row = pipeline.encode([prepare(frame, bundle.manifest.preprocessing)], workspace, ("encoder",))
        logits, heat = workspace.read("grade_logits", row)[0], workspace.read("heat", row)[0]
        # The recorded map and grade go on, since a cell on the threshold would change the graph.
        workspace.write("heat", row, np.array(case.heat))
        workspace.write("grade_logits", row, np.array(case.probabilities))
        workspace.run(("graph", "memory"), row)
        scores = [score[token] for score, token in zip(follow(pipeline, case.tokens), case.tokens, strict=True)]
        recorded = np.array(case.log_probabilities)
        same_grade = logits.argmax() == np.argmax(case.probabilities)
        errors = {
            "grade probability": (np.abs(np.exp(log_softmax(logits)) - case.probabilities).max(), vision),
            "heat map": (np.abs(heat - case.heat).mean() if same_grade else 0.0, vision),
            "token score": ((np.abs(scores - recorded) / np.maximum(-recorded, 1)).max(), language),
        }
        for what, (error, limit) in errors.items():
            check_finite(np.asarray(error))
            if error > limit:
                raise ModelError(
                    f"{bundle.manifest.name} gives wrong answers with {pipeline.backend.name} on this machine: "
                    f"the {what} of {case.file} is off by {error:.3f}, and {limit} is allowed."
                )
    return len(cases)


def verify_once(bundle: Bundle, pipeline: LuxPipeline) -> None:
    """Verifies on the first load of a bundle with each machine and runtime."""
    stamp = cache_folder() / "verified" / fingerprint(bundle.digest, pipeline.backend.identity)
    if not stamp.exists():
        verify(bundle, pipeline)
        with suppress(OSError):  # with no cache to write to, every load verifies
            stamp.parent.mkdir(parents=True, exist_ok=True)
            stamp.touch()
