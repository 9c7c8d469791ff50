"""A frame on its way through the engine: the model's input, its output, and the task that carries both."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..decoding.decoder import TokenSequence
from ..decoding.search import DecodingParams
from ..io.pixels import Box


@dataclass(frozen=True)
class ModelInput(ABC):
    """A preprocessed frame. Each family adds what it needs."""

    image: np.ndarray  # uint8, at the network's size
    box: Box  # where `image` lies in the frame

    @abstractmethod
    def tensors(self) -> dict[str, np.ndarray]:
        """The first stage's inputs by name, without a batch axis."""


@dataclass(frozen=True)
class ModelOutput:
    """What the stages made of one frame, or why it is unsuitable."""

    outputs: dict[str, Any] = field(default_factory=dict)  # the family's own
    sequences: Sequence[TokenSequence] = ()
    refusal: str | None = None

    @property
    def tokens(self) -> list[int]:
        return [token for sequence in self.sequences for token in sequence.tokens]


# It yields sequences to decode, goes on once they have all ended, and returns the frame's output.
PipelineCoroutine = Generator[list[TokenSequence], None, ModelOutput]


@dataclass(eq=False)
class Task[InputT: ModelInput]:
    """One frame, from its submission to its output."""

    input: InputT
    params: DecodingParams
    check_suitability: bool = True
    streamed: bool = False  # its tokens are read as they come
    bulk: bool = False  # it is one of many frames, so a single frame goes before it

    source: str | None = None  # these five are for its record
    frame: int = 0
    time_s: float | None = None
    about: dict[str, Any] = field(default_factory=dict)  # the record's fields on how it was read
    prepare_seconds: float = 0.0

    sequences: list[TokenSequence] = field(default_factory=list)  # all that its coroutine has yielded
    output: ModelOutput | None = None
    error: BaseException | None = None
    retried: bool = False  # a step that it shared failed, so it now runs alone
    cancelled: bool = False  # any thread may set it
    network_seconds: float = 0.0  # its share of the scheduler's steps

    @property
    def finished(self) -> bool:
        """Whether it has an output or an error."""
        return self.output is not None or self.error is not None

    @property
    def live(self) -> bool:
        """Whether the scheduler still has work to do for it."""
        return not (self.finished or self.cancelled)

    def result(self) -> ModelOutput:
        """The output of a finished task. A failed one raises its error."""
        if self.error:
            raise self.error
        assert self.output is not None
        return self.output
