"""Greedy and beam search over the `step` stage, for every back end."""

from dataclasses import dataclass, field

import numpy as np

from .errors import InputError, ModelError
from .workspace import Workspace

START, END = 0, 1  # T5's padding and end tokens
HIDDEN = -1e9  # added to the score of what may not be seen or chosen
MAX_BEAMS = 16
GPU_STRIDE = 4  # steps queued between two looks at the tokens


@dataclass(frozen=True)
class Search:
    max_tokens: int
    min_tokens: int = 0
    beams: int = 1
    length_penalty: float = 1.0

    def check(self, limit: int) -> None:
        counts = (self.beams, self.min_tokens, self.max_tokens)
        if not all(isinstance(count, int | np.integer) for count in counts):
            raise InputError("beams, min_tokens and max_tokens must be whole numbers.")
        if not 1 <= self.beams <= MAX_BEAMS:
            raise InputError(f"beams must be from 1 to {MAX_BEAMS}, not {self.beams}.")
        if not 1 <= self.max_tokens <= limit:
            raise InputError(f"max_tokens must be from 1 to this model's {limit}, not {self.max_tokens}.")
        if not 0 <= self.min_tokens <= self.max_tokens:
            raise InputError(f"min_tokens must be from 0 to max_tokens ({self.max_tokens}), not {self.min_tokens}.")


@dataclass(frozen=True)
class Decoded:
    tokens: list[int]  # with the end token, if one came
    regions: list[int]  # eq. 10's likeliest region for each token


def decode(workspace: Workspace, rows: range, search: Search) -> list[Decoded]:
    """Decodes the frames whose `memory` stage has run."""
    rewind(workspace, rows)
    return (greedy if search.beams == 1 else beam_search)(workspace, rows, search)


def rewind(workspace: Workspace, rows: range) -> None:
    """Back to the first token. What the cache still holds lies ahead of each query, so it is masked."""
    workspace.write("tokens", rows, START)
    workspace.write("slot", rows, 0)
    workspace.write("position", rows, np.arange(workspace.slots) // workspace.beams)
    workspace.write("hidden", rows, 0)


def check_finite(values: np.ndarray) -> None:
    if not np.isfinite(values).all():
        raise ModelError("The model gave a value that is not finite; export it again, in fp32 if it was fp16.")


def greedy(workspace: Workspace, rows: range, search: Search) -> list[Decoded]:
    workspace.write("min_tokens", rows, search.min_tokens)
    stride = 1 if workspace.backend.device == "cpu" else GPU_STRIDE
    for count in range(1, search.max_tokens + 1):
        workspace.run(("step", "pick"), rows)
        if count == search.max_tokens or (count > search.min_tokens and count % stride == 0):
            trace = workspace.read("trace", rows)[:, :count]  # (rows, count, [token, region, sum of logits])
            check_finite(trace)
            if (trace[:, :, 0] == END).any(1).all():
                break
    decoded = []
    for tokens, regions in trace[:, :, :2].astype(int).transpose(0, 2, 1).tolist():
        length = tokens.index(END) + 1 if END in tokens else len(tokens)
        decoded.append(Decoded(tokens[:length], regions[:length]))
    return decoded


def beam_search(workspace: Workspace, rows: range, search: Search) -> list[Decoded]:
    """A frame's beams share one cache and one cross-attention memory, and nothing is ever reordered.

    Each step appends a slot for each beam, and a mask shows a beam only its ancestors' slots.
    """
    width = search.beams
    frames = [_Beams(search, prefix) for prefix in workspace.read("prefix", rows)]
    for step in range(search.max_tokens):
        hidden = np.full((len(rows), width, workspace.slots), HIDDEN, np.float32)
        tokens = np.full((len(rows), width), START)
        for row, frame in enumerate(frames):
            for lane, beam in enumerate(frame.running):
                hidden[row, lane, [*beam.slots, step * width + lane]] = 0
                tokens[row, lane] = beam.tokens[-1] if step else START
        workspace.write("hidden", rows, hidden)
        workspace.write("tokens", rows, tokens)
        workspace.write("slot", rows, step * width)
        workspace.run(("step",), rows)
        logits, regions = workspace.read("logits", rows), workspace.read("attribution", rows)
        check_finite(logits)
        for row, frame in enumerate(frames):
            if frame.running:
                frame.advance(step, logits[row], regions[row].tolist())
        if not any(frame.running for frame in frames):
            break
    return [Decoded(frame.finished[0][1].tokens, frame.finished[0][1].regions) for frame in frames]


@dataclass(frozen=True)
class _Beam:
    score: float = 0.0
    tokens: list[int] = field(default_factory=list)
    regions: list[int] = field(default_factory=list)
    slots: list[int] = field(default_factory=list)


class _Beams:
    """One frame's search, by the rules of Transformers' `generate` with `early_stopping=False`."""

    def __init__(self, search: Search, prefix: np.ndarray) -> None:
        self.search, self.prefix = search, prefix
        self.running = [_Beam()]
        self.finished: list[tuple[float, _Beam]] = []

    def advance(self, step: int, logits: np.ndarray, regions: list[int]) -> None:
        search, width = self.search, self.search.beams
        penalty = (step + 1) ** search.length_penalty
        running = []
        for rank, (score, lane, token) in enumerate(self._candidates(step, logits[: len(self.running)])):
            old = self.running[lane]
            slot = step * width + lane
            beam = _Beam(score, [*old.tokens, token], [*old.regions, regions[lane]], [*old.slots, slot])
            if token != END and step + 1 < search.max_tokens:
                running.append(beam)
            elif rank < width:
                self.finished.append((score / penalty, beam))
        self.finished = sorted(self.finished, key=lambda entry: -entry[0])[:width]
        hopeless = running and len(self.finished) == width and running[0].score / penalty <= self.finished[-1][0]
        self.running = [] if hopeless else running[:width]

    def _candidates(self, step: int, logits: np.ndarray) -> list[tuple[float, int, int]]:
        """The best continuations as (score, lane, token): twice the beams, since each beam may end."""
        if self.prefix[step] >= 0:
            return [(beam.score, lane, int(self.prefix[step])) for lane, beam in enumerate(self.running)]
        scores = log_softmax(logits) + np.array([[beam.score] for beam in self.running], np.float32)
        if step < self.search.min_tokens:
            scores[:, END] = -np.inf
        flat = scores.ravel()
        best = np.argpartition(flat, -2 * self.search.beams)[-2 * self.search.beams :]
        best = best[np.lexsort((best, -flat[best]))]
        lanes, tokens = np.divmod(best, scores.shape[1])
        return list(zip(flat[best].tolist(), lanes.tolist(), tokens.tolist(), strict=True))


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))
