"""Continuous batching: each of a decoder's batch slots holds one sequence, and takes the next as soon as that ends."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from ..backends.base import Backend, Buffer
from ..bundle.manifest import Manifest, StageSpec
from ..runtime.workspace import Workspace
from .search import DecodingParams, log_softmax
from .speculative import Drafter

_BEAM_ROWS = 8


@dataclass(eq=False)
class TokenSequence:
    """One run of a decoder: what its `memory` stage reads, and the tokens as they come."""

    inputs: dict[str, Buffer | np.ndarray]  # each one row, on the device or the host
    params: DecodingParams
    prefix: Sequence[int] = ()  # forced
    drafter: Drafter | None = None
    decoder: str = ""  # what its stages' names start with
    tokens: list[int] = field(default_factory=list)  # with the end token, if one came
    regions: list[int] = field(default_factory=list)  # each token's likeliest, as the step numbers them
    region_of: dict[int, int] = field(default_factory=dict)  # those numbers' places in the result, if they have one
    log_probability: float | None = None  # of the tokens past the prefix, where the search computes it
    done: bool = False


class Decoder(ABC):
    """One of a bundle's decoders, with a search that a subclass supplies. A row is a batch slot."""

    def __init__(self, backend: Backend, manifest: Manifest, name: str, beams: int) -> None:
        self.decoding, self.soft = manifest.decoding, manifest.decoding.soft_tokens
        self.memory, self.step, self.pick, self.greedy = (name + x for x in ("memory", "step", "pick", "greedy"))
        rows = backend.rows if beams == 1 else min(backend.rows, _BEAM_ROWS)
        self.space = Workspace(backend, self.stages(manifest), rows, beams, self.decoding.slots(beams))
        self.active: dict[int, TokenSequence] = {}
        self._makes_prefix = "prefix" in manifest.stages[self.memory].outputs
        self._position = np.r_[: self.soft, self.soft + np.arange(self.space.slots - self.soft) // beams]
        self._tainted = False
        self.space.capture_anywhere((self.memory,), 1)
        if self.soft:
            self.space.capture_anywhere((self.step,), 1, self.soft)
        self.capture_steps()

    def stages(self, manifest: Manifest) -> dict[str, StageSpec]:
        return {stage: manifest.stages[stage] for stage in (self.memory, self.step, self.pick)}

    def capture_steps(self) -> None:
        """Captures what `decode` and `score` run."""
        self.space.capture((self.step,))

    @abstractmethod
    def decode(self, rows: range) -> None:
        """Adds at least one token to each active sequence. They all lie within `rows`."""

    @property
    def full(self) -> bool:
        return len(self.active) == self.space.rows

    def admit(self, sequence: TokenSequence) -> None:
        """Gives a sequence a free row."""
        index = next(index for index in range(self.space.rows) if index not in self.active)
        row = range(index, index + 1)
        self._prefill(row, sequence)
        self.active[index] = sequence
        if self._makes_prefix:
            sequence.prefix = [token for token in self.space.read("prefix", row)[0].tolist() if token >= 0]
        self.begin(row, sequence)

    def begin(self, row: range, sequence: TokenSequence) -> None:  # noqa: B027
        """Sets up the search's own state for a sequence that was just admitted."""

    def advance(self) -> None:
        """At least one more token for every sequence. Those that end, or were cancelled, leave their rows."""
        if self.active:
            self.decode(self.space.covering(min(self.active), max(self.active)))
        self.release()

    def release(self) -> None:
        self.active = {row: sequence for row, sequence in self.active.items() if not sequence.done}

    def reset(self) -> None:
        """Drops every sequence after a failure. The buffers are cleared before reuse, since a NaN passes any mask."""
        self.active, self._tainted = {}, True

    def score(self, sequence: TokenSequence, tokens: Sequence[int]) -> Iterator[np.ndarray]:
        """Scores `tokens` with teacher forcing, and yields the log-probabilities at each position.

        The decoder must be idle, and have one beam.
        """
        space, row = self.space, range(1)
        self._prefill(row, sequence)
        for slot, token in enumerate([self.decoding.start, *tokens[:-1]], self.soft):
            space.write("tokens", row, token)
            space.write("slot", row, slot)
            space.run((self.step,), row)
            yield log_softmax(space.read("logits", row)[0, 0])

    def slots(self, rows: range) -> list[int]:
        """The cache slot that each row writes next."""
        return [self.soft + len(self.active[row].tokens) if row in self.active else 0 for row in rows]

    def append(self, sequence: TokenSequence, token: int, region: int) -> None:
        sequence.regions.append(region)  # first, since a reader on another thread goes by the tokens
        sequence.tokens.append(token)
        sequence.done = token == self.decoding.end or len(sequence.tokens) == sequence.params.max_tokens

    def _prefill(self, row: range, sequence: TokenSequence) -> None:
        """Runs `memory` and any soft prefix. What the cache still holds lies ahead of each query, so it is masked."""
        space = self.space
        if self._tainted:
            space.clear()
            self._tainted = False
        for name, value in sequence.inputs.items():
            if isinstance(value, np.ndarray):
                space.write(name, row, value)
            else:
                space.backend.copy(space.view(name, row), value)
        space.run((self.memory,), row)
        space.write("position", row, self._position)
        if self.soft:
            space.write("slot", row, 0)
            space.write("hidden", row, 0, self.soft)
            space.run((self.step,), row, self.soft)
