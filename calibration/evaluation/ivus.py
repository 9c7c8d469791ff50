"""PlaqueCap's results against a data folder's masks and captions."""

import re
from dataclasses import dataclass

import numpy as np

from ...engine import Result
from ...engine.families.ivus.crop import find_picture
from ...engine.families.ivus.fields import Arc
from ...engine.families.ivus.masks import read_mask
from ...engine.families.ivus.vessel import LUMEN, WALL, find_plaques
from ...engine.families.regions import fill, fill_polygons
from ...engine.frames import read_frame
from ...engine.io.pixels import to_grey
from ..dataset import Sample
from .metrics import overlap
from .results import Captioned, Evaluation

_APPEARANCE = re.compile(r"\w+ echoes and \w+ shadow")


@dataclass(frozen=True)
class Comparison:
    frame: dict[str, float]
    plaques: list[dict[str, float]]  # for each plaque of the labelled mask; one that was missed scores 0
    captions: list[tuple[str, str]]  # ours and the reference, for each plaque that was found


def evaluate_ivus(evaluation: Evaluation, captioned: Captioned) -> None:
    """Adds the metrics of walls, plaques and captions, over the samples that have a mask."""
    compared = [(sample, compare(sample, result)) for sample, result in captioned.pairs if sample.mask]
    evaluation.add_means([(sample, found.frame) for sample, found in compared])
    evaluation.add_means([(sample, scores) for sample, found in compared for scores in found.plaques])
    if captions := [(sample, *pair) for sample, found in compared for pair in found.captions]:
        evaluation.add_text_metrics(captions)


def compare(sample: Sample, result: Result) -> Comparison:
    """Returns one frame's scores against its labelled mask and captions."""
    assert sample.mask
    frame = read_frame(sample.file)
    truth = read_mask(sample.mask, frame.shape)
    scores: dict[str, float] = {}
    if result.vessel and result.wall and result.lumen and (truth == LUMEN).any():
        lumen = fill_polygons(result.lumen, truth.shape)
        scores["dice"], scores["iou"] = overlap(truth == WALL, fill_polygons(result.wall, truth.shape) & ~lumen)
        scores["lumen_dice"] = overlap(truth == LUMEN, lumen)[0]
        scores["burden_error"] = abs(result.vessel.plaque_burden - np.mean(truth[truth > 0] == WALL))
    (left, top, right, bottom), _ = find_picture(to_grey(frame))
    wanted = find_plaques(truth, sample.mm_per_pixel, ((left + right) / 2, (top + bottom) / 2))
    if wanted and not scores:
        marked = np.logical_or.reduce([plaque.pixels for plaque in wanted])
        scores["dice"], scores["iou"] = overlap(marked, fill(result.regions, truth.shape))

    found, plaques, captions = [fill([region], truth.shape) for region in result.regions], [], []
    references = sample.captions_of(len(wanted))
    for index, plaque in enumerate(wanted):
        shared = [np.count_nonzero(plaque.pixels & pixels) for pixels in found]
        region = result.regions[int(np.argmax(shared))] if any(shared) else None
        placed = bool(region and region.arc and _same_place(region.arc, plaque.arc))
        plaques.append({"plaque_found": float(bool(region)), "plaque_position": float(placed)})
        for reference in references[index : index + 1]:
            captions += [(region.caption, reference)] if region and region.caption else []
            if appearance := _APPEARANCE.search(reference):
                alike = bool(region and appearance[0] in str(region.caption))
                plaques[-1] |= {"plaque_echo": float(alike), "plaque_position_and_echo": float(alike and placed)}
    return Comparison(scores, plaques, captions)


def _same_place(ours: Arc, theirs: Arc) -> bool:
    """Returns whether two arcs' ends are each within an hour. An arc that nearly closes has no ends to compare."""
    if min(ours.degrees, theirs.degrees) >= 300 and 360 in (ours.degrees, theirs.degrees):
        return True
    ends = ((ours.start, theirs.start), (ours.end, theirs.end))
    return abs(ours.degrees - theirs.degrees) < 180 and all((a - b + 1) % 12 <= 2 for a, b in ends)
