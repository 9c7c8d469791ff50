"""What the two colitis families' pipelines share: the refusals, the grade, the findings and their regions."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ...decoding.decoder import TokenSequence
from ...decoding.search import check_finite, log_softmax
from ...frames import Frame
from ...result import Grade, Region, Token
from ...runtime.pipeline import Pipeline
from ...runtime.task import ModelOutput, Task
from ..regions import outline
from .preprocessing import ColitisInput, prepare
from .text.descriptions import POSITIONS, describe
from .text.formatter import format_caption
from .text.observed import conflicts, observed
from .text.prompt import without_reported

MIN_TISSUE = 0.08  # of the frame; a field on a wide recorder's screen is about 0.3
MIN_SIDE = 64  # pixels across the field
MIN_BRIGHTNESS = 20  # mean red, of 255; a well-exposed field has about 170
MIN_SHARPNESS = 1.0  # where no suitability check is fitted, this still refuses a plain colour
USABLE = "ok"
# Each view that cannot be graded, and the reason that is given.
UNUSABLE_VIEWS = {
    "stool": "Stool hides the mucosa.",
    "blur": "The mucosa is blurred, or too close to judge.",
    "other": "The frame shows another organ than the colon.",
    "instrument": "An instrument is in view.",
    "polyp": "The frame shows a polyp, which is not colitis; this model cannot describe it.",
}
_FAR = 1.4  # times the suitability check's limit; other organs and instruments lie within it
_OUT_OF_DISTRIBUTION = "The frame is unlike the colonoscopy frames that this model was calibrated on."


class ColitisPipeline(Pipeline[ColitisInput]):
    def prepare(self, frame: Frame, **options: Any) -> ColitisInput:
        return prepare(frame.pixels, self.manifest.preprocessing, frame.pixel_aspect)

    def refuse(self, model_input: ColitisInput) -> str | None:
        left, top, right, bottom = model_input.box
        if model_input.tissue < MIN_TISSUE:
            return "The frame shows too little that is coloured like mucosa in white light."
        if min(right - left, bottom - top) < MIN_SIDE:
            return f"The field is under {MIN_SIDE} pixels across."
        if model_input.brightness < MIN_BRIGHTNESS:
            return "The frame is too dark to grade."
        if model_input.sharpness < (self.suitability.min_sharpness if self.suitability else MIN_SHARPNESS):
            return "The frame is too blurred or featureless to grade."
        return None

    def refuse_encoded(self, task: Task, outputs: dict[str, Any]) -> str | None:
        """Why a frame is unsuitable, where the encoder's outputs show it.

        The view's reason is the more useful, but its classes mean nothing far out of distribution.
        """
        descriptor = outputs["descriptor"]
        if task.check_suitability and "view_logits" in outputs and not self.out_of_distribution(task, descriptor, _FAR):
            shares = dict(zip(self.manifest.model["views"], np.exp(log_softmax(outputs["view_logits"])), strict=True))
            if shares.pop(USABLE) < 0.5:
                return UNUSABLE_VIEWS[max(shares, key=shares.__getitem__)]
        return _OUT_OF_DISTRIBUTION if self.out_of_distribution(task, descriptor) else None

    def evidence(self, row: range) -> tuple[np.ndarray, np.ndarray]:
        """The grades' probabilities and then the findings'; the Grad-CAM map and then the lesion maps."""
        outputs = self.outputs(row, "grade_logits", "heat", *self._of_model("finding_logits", "lesion_maps"))
        findings = 0.5 + np.tanh(outputs.get("finding_logits", np.zeros(0)) / 2) / 2  # a sigmoid that cannot overflow
        probabilities = np.concatenate([np.exp(log_softmax(outputs["grade_logits"])), findings.ravel()])
        return probabilities, np.concatenate([outputs["heat"], outputs.get("lesion_maps", [])])

    def impose(self, row: range, probabilities: np.ndarray, heat: np.ndarray) -> None:
        labels, cells = len(self.manifest.labels), self.manifest.preprocessing.grid**2
        # The later stages read only which grade is highest, and which findings' logits are positive.
        self.frames.write("grade_logits", row, probabilities[:labels])
        self.frames.write("heat", row, heat[:cells])
        if self._of_model("finding_logits"):
            self.frames.write("finding_logits", row, probabilities[labels:].reshape(-1, 2) - 0.5)
        if self._of_model("lesion_maps"):
            self.frames.write("lesion_maps", row, heat[cells:])
        super().impose(row, probabilities, heat)

    def graded(self, row: range) -> dict[str, Any]:
        """The frame stages' outputs in one read, with the grade's `label`."""
        heads = self._of_model("grade_logits", "finding_logits", "view_logits")
        outputs = self.outputs(row, *heads, "heat", "mass", "owner", "zone", "descriptor")
        for name in heads:
            check_finite(outputs[name])
        return outputs | {"label": self.manifest.labels[int(outputs["grade_logits"].argmax())]}

    def templates(self, outputs: dict[str, Any]) -> Iterator[str]:
        """The template caption of the heads' grade and findings, where the model has findings."""
        if findings := self.manifest.model.get("findings"):
            above = outputs["finding_logits"] > 0
            levels = dict(zip(findings, (above[:, 0] * (1 + above[:, 1])).tolist(), strict=True))
            lesions = self.manifest.model.get("lesions", ())
            heaviest = outputs["zone"].reshape(len(lesions) or 1, -1)[:, 0].tolist()
            yield describe(outputs["label"], levels, dict(zip(lesions, heaviest, strict=False)))

    def report(self, model_input: ColitisInput, output: ModelOutput, pieces: Sequence[Token]) -> dict[str, Any]:
        """The result's fields, with the decoder's `pieces` formatted as its caption."""
        outputs, label = output.outputs, output.outputs["label"]
        shares = np.exp(log_softmax(outputs["grade_logits"])).astype(float).round(6).tolist()
        nodes = _heaviest_first(outputs["mass"])
        words = format_caption(pieces, ended=output.sequences[0].tokens[-1] == self.manifest.decoding.end)
        caption = "".join(word.text for word in words)
        stated = observed(without_reported(caption) if self.manifest.template_captions else caption)
        taught = {name: stated[name] for name in self.manifest.model.get("findings", ())}
        return {
            "caption": caption,
            "grade": Grade(label, dict(zip(self.manifest.labels, shares, strict=True))),
            "observed": taught or None,
            "conflicts": conflicts(label, caption, taught),
            "regions": [self._region(model_input, outputs, node) for node in nodes],
            "tokens": words,
            "token_ids": output.sequences[0].tokens,
            "heat": outputs["heat"].reshape(model_input.field.shape),
        }

    def so_far(self, sequences: Sequence[TokenSequence]) -> list[list[Token]]:
        captions = [sequence for sequence in sequences if not sequence.decoder]
        return [self.pieces(s.tokens[:], [s.region_of.get(node) for node in s.regions[:]]) for s in captions]

    @staticmethod
    def region_of(outputs: dict[str, Any]) -> dict[int, int]:
        """Each graph node's place in the result's `regions`. Padding, and the key for no region, have none."""
        return {node: index for index, node in enumerate(_heaviest_first(outputs["mass"]))}

    def _region(self, model_input: ColitisInput, outputs: dict[str, Any], node: int) -> Region:
        """The nodes, and `owner`'s maps, are in equal runs: one for each kind of lesion."""
        mass, owners = outputs["mass"], outputs["owner"].reshape(-1, *model_input.field.shape)
        run = node * len(owners) // len(mass)
        if lesions := self.manifest.model.get("lesions"):
            kind = lesions[run]
        else:  # a normalised map peaks somewhere even on healthy mucosa
            kind = "evidence" if outputs["label"].startswith("0") else self.manifest.region_kind
        return Region(
            kind,
            *outline(owners[run] == node, model_input.box),
            POSITIONS[outputs["zone"][node]],
            round(float(mass[node] / mass.sum()), 4),
        )

    def _of_model(self, *names: str) -> list[str]:
        """Those of the encoder's possible outputs that this model has."""
        return [name for name in names if name in self.manifest.stages["encoder"].outputs]


def _heaviest_first(mass: np.ndarray) -> list[int]:
    return [node for node in np.argsort(-mass, kind="stable").tolist() if mass[node] > 0]
