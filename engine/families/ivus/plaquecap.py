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
from ..regions import trace
from .crop import IvusCrop, crop_ivus
from .fields import Vessel
from .masks import read_mask
from .scale import picture_scale
from .vessel import LUMEN, WALL, Plaque, extent, find_plaques, position, prompt_of, tidy

MIN_SIDE, MIN_CONCENTRIC, MAX_COLOURED = 96, 0.45, 0.3
NO_PLAQUE = "No plaque found."
_MAX_SIDE = 1024  # a larger picture is measured at this size
_SMOOTHING = 0.7  # cells: an artery's contours are smoother than its speckle
_PLACE = re.compile(r"all round|(?:at|from \w+ to) \w+ o'clock")
_EXTENT = re.compile(r"\w+ quadrants?")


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

    def prepare(self, frame: Frame, **options: Any) -> IvusInput:
        crop = crop_ivus(frame.pixels, self.manifest.preprocessing.size, frame.pixel_aspect)
        left, top, right, bottom = crop.box
        scale, problem = picture_scale(frame.scales, crop.box)
        model_input = IvusInput(**vars(crop), pixel_aspect=frame.pixel_aspect, scale=scale, scale_problem=problem)
        if (supplied := options.get("mask", frame.mask)) is None:
            return model_input
        mask = read_mask(supplied, frame.pixels.shape)[top:bottom, left:right]
        return replace(model_input, mask=cv2.resize(mask, model_input.canvas, interpolation=cv2.INTER_NEAREST_EXACT))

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
        return self._mask(model_input, self.frames.read("mask_logits", row)[0])

    def _mask(self, model_input: IvusInput, logits: np.ndarray) -> np.ndarray:
        """The segmenter's logits as a mask of the canvas's size."""
        check_finite(logits)
        smooth = np.atleast_3d(cv2.GaussianBlur(logits, (0, 0), _SMOOTHING))
        maps = [cv2.resize(np.ascontiguousarray(plane), model_input.canvas) > 0 for plane in smooth.transpose(2, 0, 1)]
        return tidy(*maps) if len(maps) == 2 else maps[0].view(np.uint8)

    def coroutine(self, task: Task, row: range) -> PipelineCoroutine:
        model_input: IvusInput = task.input
        outputs = self.outputs(row, "descriptor", "mask_logits")
        if self.out_of_distribution(task, outputs["descriptor"]):
            return ModelOutput(
                refusal="The frame is unlike the intravascular ultrasound that this model was calibrated on."
            )
        mask = self._mask(model_input, outputs["mask_logits"]) if model_input.mask is None else model_input.mask
        if model_input.mask is None and "lumen" in self.manifest.labels and not mask.any():
            return ModelOutput(refusal="No lumen was found in the frame.")
        scale = (
            math.sqrt(math.prod(model_input.mm_per_pixel) * model_input.cell_px) if model_input.mm_per_pixel else None
        )
        plaques = find_plaques(mask, scale, (model_input.canvas[0] / 2, model_input.canvas[1] / 2))
        sequences = [self._sequence(plaque, task, row) for plaque in plaques]
        if sequences:
            if not self.backend.overlaps:
                self.frames.run(("sam",), row)
            yield sequences
        return ModelOutput({"mask": mask, "plaques": plaques}, sequences)

    def _sequence(self, plaque: Plaque, task: Task, row: range) -> TokenSequence:
        """The sequence that captions one plaque, prompted with its box and its mask."""
        box, mask = prompt_of(plaque.pixels, self.manifest.preprocessing.size)
        inputs = {name: self.frames.view(name, row) for name in ("image_tokens", "image")} | {"box": box, "mask": mask}
        return TokenSequence(inputs, task.params, drafter=self.drafter(task.params, self.table))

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
        text = " ".join(self.tokenizer.decode(sequence.tokens).split())
        if (
            self.manifest.template_captions
        ):  # the decoder may be an hour out, and a caption must not contradict the measurement
            return _EXTENT.sub(extent(plaque.arc), _PLACE.sub(position(plaque.arc), text))
        return text
