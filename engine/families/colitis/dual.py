"""The dual-branch pipeline: grade, prompt, caption, and the refiner's rewrite where it keeps the meaning."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from difflib import SequenceMatcher
from typing import Any

import numpy as np

from ...decoding.decoder import TokenSequence
from ...decoding.search import DecodingParams
from ...decoding.speculative import table_from
from ...frames import Frame
from ...result import Token
from ...runtime.task import ModelOutput, PipelineCoroutine, Task
from .pipeline import ColitisPipeline
from .preprocessing import ColitisInput
from .text.descriptions import grade_prefix
from .text.guard import keeps_meaning
from .text.observed import supplied_conflicts
from .text.prompt import GRADE, check_findings, parse_grade, prompt, reported, without_reported

REFINER = "refiner-"  # before the names of the second decoder's stages


class DualPipeline(ColitisPipeline):
    frame_stages, options, reference_model = ("encoder", "features"), ("findings",), "dual-base"

    def check_options(self, options: Mapping[str, Any]) -> None:
        check_findings(options.get("findings", {}))

    def prepare(self, frame: Frame, **options: Any) -> ColitisInput:
        findings = check_findings(options.get("findings") or frame.findings or {})
        return replace(super().prepare(frame), findings=findings)

    def probe(self, frame: np.ndarray) -> ColitisInput:
        return self.prepare(Frame(frame, findings={"bleeding": "yes", "ulceration": "no"}))

    def coroutine(self, task: Task, row: range) -> PipelineCoroutine:
        outputs, params = self.graded(row), task.params
        if refusal := self.refuse_encoded(task, outputs):
            return ModelOutput(refusal=refusal)
        inputs = {name: self.frames.view(name, row) for name in ("visual", "owner")}
        inputs["prompt"] = self._padded("memory", "prompt", self._encode(prompt(outputs["label"], task.input.findings)))
        prefix = self._encode(grade_prefix(outputs["label"]))
        templates = (text + reported(task.input.findings) for text in self.templates(outputs))
        raw = TokenSequence(inputs, params, prefix, self.drafter(params, self.table, templates))
        raw.region_of = self.region_of(outputs)
        yield [raw]
        rewrite = self._rewrite(raw.tokens, prefix, params)
        yield [rewrite]
        return ModelOutput(outputs, [raw, rewrite])

    def describe(self, model_input: ColitisInput, output: ModelOutput) -> dict[str, Any]:
        raw, rewrite = output.sequences
        pieces = self.so_far([raw])[0]
        text = "".join(piece.text for piece in pieces)
        refined = self._guarded(text, rewrite)
        if self.manifest.template_captions:  # this sentence is the caller's, so it says exactly what was supplied
            ended = raw.tokens[-1] == self.manifest.decoding.end
            refined = without_reported(refined) + reported(model_input.findings) * ended
        fields = self.report(model_input, output, pieces if refined == text else _carry_regions(pieces, refined))
        supplied = model_input.findings.get(GRADE)
        if supplied and not set(parse_grade(supplied) or ()) <= set(parse_grade(fields["grade"].label) or ()):
            fields["grade"] = replace(fields["grade"], supplied=supplied)
        fields["conflicts"] += supplied_conflicts(fields["grade"].label, model_input.findings, fields["observed"] or {})
        return fields | {"findings": dict(model_input.findings)}

    def refine(self, caption: str) -> str:
        """The refiner and its guard on any caption that opens with a grade."""
        params, prefix = (
            DecodingParams(self.manifest.decoding.max_tokens),
            self._encode(caption.partition(":")[0] + ":"),
        )
        sequence = self._rewrite(self._encode(caption), prefix, params)

        def work() -> None:
            decoder = self.decoder(REFINER)
            decoder.admit(sequence)
            while decoder.active:
                decoder.advance()

        self.scheduler.alone(self, work)
        return self._guarded(caption, sequence)

    def _guarded(self, raw: str, rewrite: TokenSequence) -> str:
        """The refiner's text if it keeps the raw caption's meaning, or else the raw caption."""
        refined = self.tokenizer.decode(rewrite.tokens)
        return refined if keeps_meaning(raw, refined) else raw

    def _rewrite(self, tokens: list[int], prefix: list[int], params: DecodingParams) -> TokenSequence:
        """The refiner's sequence for these tokens. It drafts from them, since it copies most."""
        end = self.manifest.decoding.end
        text = [token for token in tokens if token != end]
        inputs: dict[str, Any] = {"text": self._padded(f"{REFINER}memory", "text", text)}
        return TokenSequence(inputs, params, prefix, self.drafter(params, table_from([*text, end])), REFINER)

    def _encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False).ids

    def _padded(self, stage: str, name: str, tokens: list[int]) -> np.ndarray:
        """The tokens and an end token, cut or padded to the length of a stage's input."""
        padded = np.zeros(int(self.manifest.stages[stage].inputs[name].shape[1]), np.int32)
        ended = [*tokens, self.manifest.decoding.end][: len(padded)]
        padded[: len(ended)] = ended
        return padded


def _carry_regions(pieces: Sequence[Token], text: str) -> list[Token]:
    """A new text's characters, each with the region of the old one's that it matches. A new word has none."""
    old = [piece.region for piece in pieces for _ in piece.text]
    regions: list[int | None] = [None] * len(text)
    matcher = SequenceMatcher(None, "".join(piece.text for piece in pieces), text, autojunk=False)
    for source, target, size in matcher.get_matching_blocks():
        regions[target : target + size] = old[source : source + size]
    return [Token(*pair) for pair in zip(text, regions, strict=True)]
