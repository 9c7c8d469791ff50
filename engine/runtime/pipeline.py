"""A family's pipeline: it names its stages, and turns their outputs into a result."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from itertools import product
from typing import Any, ClassVar

import numpy as np
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from ..backends.base import Backend
from ..bundle.manifest import Manifest
from ..decoding.decoder import Decoder, TokenSequence
from ..decoding.search import DecodingParams
from ..decoding.speculative import Drafter, Table
from ..frames import Frame
from ..result import Result, Token
from .scheduler import Scheduler
from .suitability import SuitabilityCheck
from .task import ModelInput, ModelOutput, PipelineCoroutine, Task
from .workspace import Workspace


class Pipeline[InputT: ModelInput](ABC):
    """A family subclasses it. The manifest names each stage's tensors."""

    frame_stages: ClassVar[tuple[str, ...]]  # they run once a frame. The first gives the evidence and the descriptor
    side_stage: ClassVar[str | None] = None  # the first of those, if it may run concurrently with the others
    options: ClassVar[tuple[str, ...]] = ()  # the keywords that a caller may supply with a frame
    reference_model: ClassVar[str] = "another family's"  # named where a model of another family is given them
    result_type: ClassVar[type[Result]] = Result

    def __init__(
        self,
        manifest: Manifest,
        tokenizer: Tokenizer,
        backend: Backend,
        suitability: SuitabilityCheck | None = None,
        table: Table | None = None,
    ) -> None:
        """`table` holds the phrases that speculative decoding drafts from."""
        self.manifest, self.tokenizer, self.backend = manifest, tokenizer, backend
        self.suitability, self.table, self.scheduler = suitability, table, Scheduler()
        stages = {name: stage for name, stage in manifest.stages.items() if name in self.frame_stages}
        self.frames = Workspace(backend, stages, backend.rows, side_stage=self.side_stage)
        self.frames.capture_anywhere(self.frame_stages, backend.rows)

    @abstractmethod
    def prepare(self, frame: Frame, **options: Any) -> InputT:
        """Preprocesses a frame. The family's `options` overrule those that it carries. Any thread may call it."""

    @abstractmethod
    def refuse(self, model_input: InputT) -> str | None:
        """Why a frame is unsuitable, where its pixels alone show it."""

    @abstractmethod
    def coroutine(self, task: Task[InputT], row: range) -> PipelineCoroutine:
        """What follows `encode` for the frame in this row of `frames`."""

    @abstractmethod
    def describe(self, model_input: InputT, output: ModelOutput) -> dict[str, Any]:
        """The fields of the frame's `Result`. Any thread may call it."""

    @abstractmethod
    def evidence(self, row: range) -> tuple[np.ndarray, np.ndarray]:
        """The first stage's answer, from 0 to 1: the probabilities of any grades and then any others, and its maps."""

    def check_options(self, options: Mapping[str, Any]) -> None:  # noqa: B027
        """Raises `InputError` for a value of one of the family's `options` that no frame could use."""

    def probe(self, frame: np.ndarray) -> InputT:
        """An input for checks, on which every stage runs whatever the first one finds."""
        return self.prepare(Frame(frame))

    def impose(self, row: range, probabilities: np.ndarray, heat: np.ndarray) -> None:
        """Runs the later frame stages as if the first had given this evidence."""
        if later := self.frame_stages[1:]:
            self.frames.run(later, row)

    def encode(self, inputs: Sequence[InputT], rows: range, stages: tuple[str, ...] | None = None) -> None:
        """Queues the frame stages, or those named, with one input in each row."""
        tensors = [model_input.tensors() for model_input in inputs]
        for name, first in tensors[0].items():
            self.frames.write(name, rows, np.stack([row[name] for row in tensors]) if len(rows) > 1 else first)
        self.frames.run(self.frame_stages if stages is None else stages, rows)

    def infer(
        self, inputs: Sequence[InputT], params: DecodingParams, check_suitability: bool = True
    ) -> list[ModelOutput]:
        """Runs the inputs as one batch, and returns their outputs."""
        tasks = [self.scheduler.submit(Task(model_input, params, check_suitability)) for model_input in inputs]
        self.scheduler.until(self, lambda: all(task.finished for task in tasks))
        return [task.result() for task in tasks]

    def decoder(self, name: str = "", beams: int = 1) -> Decoder:
        """The decoder whose stages' names start with `name`."""
        return self.scheduler.decoder(self, name, beams)

    def use_step(self, step: str) -> None:
        """Opens the decoders with one of the back end's steps. A GPU binds and captures all their shapes now."""
        self.scheduler.close_decoders()
        self.backend.use_step(step)
        if self.backend.buckets:
            for name, beams in product(self.manifest.decoders, self.backend.beams or {1, self.manifest.decoding.beams}):
                self.backend.call(partial(self.decoder, name, beams))

    def drafter(self, params: DecodingParams, table: Table | None, templates: Iterable[str] = ()) -> Drafter | None:
        """`templates` are what a decoder that was trained on template captions would write for this frame."""
        if not (table and params.drafts and params.beams == 1):
            return None
        texts, end = templates if self.manifest.template_captions else (), self.manifest.decoding.end
        return Drafter(table, [[*self.tokenizer.encode(text, add_special_tokens=False).ids, end] for text in texts])

    def outputs(self, row: range, *names: str) -> dict[str, Any]:
        """One frame's tensors, in one read."""
        return {name: values[0] for name, values in zip(names, self.frames.read_many(names, row), strict=True)}

    def out_of_distribution(self, task: Task, descriptor: np.ndarray, factor: float = 1.0) -> bool:
        """Whether the suitability check refuses a frame with this descriptor, at `factor` times its limit."""
        check = self.suitability
        return bool(check and task.check_suitability and check.distance(descriptor) > factor * check.max_distance)

    def pieces(self, tokens: Sequence[int], regions: Sequence[int | None]) -> list[Token]:
        """Each token's text, with its region."""
        stream = DecodeStream(skip_special_tokens=True)
        return [Token(stream.step(self.tokenizer, t) or "", r) for t, r in zip(tokens, regions, strict=False)]

    def as_written(self, sequences: Sequence[TokenSequence]) -> dict[str, str]:
        """A result's `raw_caption` and `finish_reason`, from the first decoder's sequences."""
        captions = [sequence.tokens for sequence in sequences if not sequence.decoder]
        ended = all(tokens[-1] == self.manifest.decoding.end for tokens in captions)
        text = " ".join(self.tokenizer.decode(tokens).strip() for tokens in captions)
        return {"raw_caption": text, "finish_reason": "end" if ended else "length"}

    def so_far(self, sequences: Sequence[TokenSequence]) -> list[list[Token]]:
        """The text of each caption that is being written."""
        return [self.pieces(sequence.tokens[:], sequence.regions) for sequence in sequences if not sequence.decoder]
