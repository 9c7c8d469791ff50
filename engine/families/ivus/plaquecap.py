"""The PlaqueCap pipeline: segment the artery, find its plaques, and caption each from one pass of SAM."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import cv2
import numpy as np

from ...decoding.decoder import TokenSequence
from ...decoding.search import check_finite
from ...frames import Frame
from ...io.pixels import square_size
from ...io.records import Scale
from ...result import Region, Token
from ...runtime.pipeline import Pipeline
from ...runtime.task import ModelOutput, PipelineCoroutine, Task
from ...runtime.workspace import Workspace
from ..regions import trace
from .captions import ECHOES, plaque_caption
from .contours import Contours, close_up_share, find_contours
from .crop import IvusCrop, close_up, crop_ivus
from .fields import Vessel
from .masks import read_mask
from .scale import picture_scale
from .vessel import LUMEN, WALL, Plaque, extent, find_plaques, position

MIN_SIDE, MIN_CONCENTRIC, MAX_COLOURED = 96, 0.55, 0.3
NO_PLAQUE = "No plaque found."
_MAX_SIDE = 1024  # a larger picture is measured at this size
_SMOOTHING = 0.7  # cells: a plaque's outline is smoother than its speckle
_APPEARANCE = re.compile(rf"Plaque with (?:{'|'.join(ECHOES)}) echoes and (?:a|no) shadow\b")


@dataclass(frozen=True)
class IvusInput(IvusCrop):
    """The crop, with the frame's scale and any mask that the caller supplied."""

    pixel_aspect: float = 1.0
    scale: Scale | None = None
    scale_problem: str | None = None  # why the frame's scale is not used
    mask: np.ndarray | None = None  # the caller's, over `box`

    @property
    def mm_per_pixel(self) -> tuple[float, float] | None:
        return self.scale.mm_per_pixel if self.scale else None

    @property
    def canvas(self) -> tuple[int, int]:
        """The width and height of its mask, whose cells are square."""
        width, height = square_size(self.box[2] - self.box[0], self.box[3] - self.box[1], self.pixel_aspect)
        shrink = max(width, height, _MAX_SIDE) / _MAX_SIDE
        return max(round(width / shrink), 1), max(round(height / shrink), 1)

    @property
    def cell_px(self) -> float:
        """The frame's pixels in one of the mask's."""
        return (self.box[2] - self.box[0]) * (self.box[3] - self.box[1]) / math.prod(self.canvas)

    def area(self, cells: int) -> tuple[int, float | None]:
        """That many cells of the mask in the frame's pixels, and in mm² if the scale is known."""
        pixels = round(cells * self.cell_px)
        return pixels, round(pixels * math.prod(self.mm_per_pixel), 3) if self.mm_per_pixel else None


class PlaquePipeline(Pipeline[IvusInput]):
    frame_stages, side_stage = ("segment", "sam"), "segment"
    options, reference_model = ("mask",), "plaquecap-base"

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._close_ups = Workspace(self.backend, self.frames.stages, 1)
        if self.manifest.preprocessing.close_up:
            self._close_ups.capture(("segment",))

    def prepare(self, frame: Frame, **options: Any) -> IvusInput:
        supplied = options.get("mask", frame.mask)
        mask = None if supplied is None else read_mask(supplied, frame.pixels.shape)
        crop = crop_ivus(frame.pixels, self.manifest.preprocessing.size, frame.pixel_aspect, mask)
        left, top, right, bottom = crop.box
        scale, problem = picture_scale(frame.scales, crop.box)
        model_input = IvusInput(**vars(crop), pixel_aspect=frame.pixel_aspect, scale=scale, scale_problem=problem)
        if mask is None:
            return model_input
        mask = cv2.resize(mask[top:bottom, left:right], model_input.canvas, interpolation=cv2.INTER_NEAREST_EXACT)
        return replace(model_input, mask=mask)

    def probe(self, frame: np.ndarray) -> IvusInput:
        model_input = self.prepare(Frame(frame))
        mask, (width, height) = np.zeros(model_input.canvas[::-1], np.uint8), model_input.canvas
        cv2.circle(mask, (width * 11 // 20, height // 2), width // 4, WALL, cv2.FILLED)
        cv2.circle(mask, (width // 2, height // 2), width * 9 // 50, LUMEN, cv2.FILLED)
        return replace(model_input, mask=mask)

    def refuse(self, model_input: IvusInput) -> str | None:
        if model_input.coloured > MAX_COLOURED:
            return "The frame is in colour, and intravascular ultrasound is grey."
        if model_input.concentric < MIN_CONCENTRIC:
            return "The frame shows no ultrasound picture that circles a catheter."
        return (
            f"The ultrasound picture is under {MIN_SIDE} pixels across." if min(model_input.canvas) < MIN_SIDE else None
        )

    def encode(self, inputs: Sequence[IvusInput], rows: range, stages: tuple[str, ...] | None = None) -> None:
        """Where the two cannot run side by side, SAM waits until there is a plaque to caption."""
        super().encode(inputs, rows, stages or self.frame_stages[: 2 if self.backend.overlaps else 1])

    def evidence(self, row: range) -> tuple[np.ndarray, np.ndarray]:
        return np.zeros(0), (1 + np.tanh(self.frames.read("mask_logits", row).ravel() / 2)) / 2

    def segment(self, model_input: IvusInput, row: range) -> np.ndarray:
        """The mask of the frame that was encoded in this row."""
        return self._mask(model_input, self.frames.read("mask_logits", row)[0])[0]

    def _mask(self, model_input: IvusInput, logits: np.ndarray) -> tuple[np.ndarray, str | None]:
        """The segmenter's logits as a mask of the canvas's size, and any reason to doubt its contours."""
        check_finite(logits)
        if logits.shape[2] == 1:
            left, top, right, bottom = model_input.window
            smooth = cv2.GaussianBlur(logits, (0, 0), _SMOOTHING)[top:bottom, left:right]
            return (cv2.resize(smooth, model_input.canvas) > 0).view(np.uint8), None
        contours = find_contours(logits, model_input)
        if contours and (margin := self.manifest.preprocessing.close_up):
            contours = self._closer(model_input, close_up_share(contours.reach, margin, model_input.grid))
        if contours is None:
            return np.zeros(model_input.canvas[::-1], np.uint8), None
        return contours.mask(model_input, model_input.canvas), contours.doubt

    def _closer(self, model_input: IvusInput, share: float) -> Contours | None:
        """Segments a close-up. The vessel fills the same share of each, however the frame was cropped or zoomed."""
        row = range(1)
        self._close_ups.write("image", row, close_up(model_input.detail, share, len(model_input.image)))
        self._close_ups.run(("segment",), row)
        logits = self._close_ups.read("mask_logits", row)[0]
        check_finite(logits)
        return find_contours(logits, model_input, share)

    def coroutine(self, task: Task, row: range) -> PipelineCoroutine:
        model_input: IvusInput = task.input
        outputs = self.outputs(row, "descriptor", "mask_logits")
        if self.out_of_distribution(task, outputs["descriptor"]):
            return ModelOutput(
                refusal="The frame is unlike the intravascular ultrasound that this model was calibrated on."
            )
        mask, doubt = model_input.mask, None
        if mask is None:
            mask, doubt = self._mask(model_input, outputs["mask_logits"])
            if "lumen" in self.manifest.labels and not (mask == LUMEN).any():
                return ModelOutput(refusal="No lumen was found in the frame.")
        scale = (
            math.sqrt(math.prod(model_input.mm_per_pixel) * model_input.cell_px) if model_input.mm_per_pixel else None
        )
        plaques = find_plaques(mask, scale, model_input.catheter(mask.shape))
        sequences = [self._sequence(plaque, task, row) for plaque in plaques]
        if sequences:
            if not self.backend.overlaps:
                self.frames.run(("sam",), row)
            yield sequences
        return ModelOutput({"mask": mask, "plaques": plaques, "doubt": doubt}, sequences)

    def _sequence(self, plaque: Plaque, task: Task, row: range) -> TokenSequence:
        """The sequence that captions one plaque, prompted with its box and its mask."""
        box, mask = task.input.prompt(plaque.pixels)
        inputs = {name: self.frames.view(name, row) for name in ("image_tokens", "image")} | {"box": box, "mask": mask}
        templates = (plaque_caption(echo, shadow, plaque.arc) for echo in ECHOES for shadow in (False, True))
        return TokenSequence(inputs, task.params, drafter=self.drafter(task.params, self.table, templates))

    def so_far(self, sequences: Sequence[TokenSequence]) -> list[list[Token]]:
        return [self.pieces(p.tokens[:], [index] * len(p.regions)) for index, p in enumerate(sequences)]

    def describe(self, model_input: IvusInput, output: ModelOutput) -> dict[str, Any]:
        mask, plaques = output.outputs["mask"], output.outputs["plaques"]
        total = sum(plaque.area for plaque in plaques)
        regions = [
            Region(
                "plaque",
                *trace(plaque.pixels, model_input.box),
                position(plaque.arc),
                round(plaque.area / total, 4),
                self._caption(plaque, sequence),
                plaque.arc,
                *model_input.area(plaque.area),
            )
            for plaque, sequence in zip(plaques, output.sequences, strict=True)
        ]
        words: list[tuple[str, int | None]] = [(w, i) for i, r in enumerate(regions) for w in str(r.caption).split()]
        words = words if regions else [(word, None) for word in NO_PLAQUE.split()]
        tokens = [Token(f" {word}" if index else word, region) for index, (word, region) in enumerate(words)]
        fields: dict[str, Any] = {
            "caption": "".join(token.text for token in tokens),
            "regions": regions,
            "tokens": tokens,
        }
        fields |= {
            "token_ids": output.tokens,
            "mm_per_pixel": model_input.mm_per_pixel and list(model_input.mm_per_pixel),
            "scale_source": model_input.scale and model_input.scale.source,
            "scale_problem": model_input.scale_problem,
            "mask_supplied": model_input.mask is not None,
            "doubt": output.outputs["doubt"],
        }
        lumen, vessel = int(np.count_nonzero(mask == LUMEN)), int(np.count_nonzero(mask))
        if not lumen:
            return fields
        (lumen_px, lumen_mm2), (vessel_px, vessel_mm2) = model_input.area(lumen), model_input.area(vessel)
        return fields | {
            "wall": trace(mask == WALL, model_input.box)[1],
            "lumen": trace(mask == LUMEN, model_input.box)[1],
            "vessel": Vessel(lumen_px, vessel_px, round(1 - lumen / vessel, 4), lumen_mm2, vessel_mm2),
        }

    def _caption(self, plaque: Plaque, sequence: TokenSequence) -> str:
        """A template-trained decoder's hours may be out or garbled, so the measured ones follow its description."""
        text = " ".join(self.tokenizer.decode(sequence.tokens).split())
        if not self.manifest.template_captions:
            return text
        appearance = _APPEARANCE.match(text)
        return f"{appearance[0] if appearance else 'Plaque'}, {position(plaque.arc)}, over {extent(plaque.arc)}."
