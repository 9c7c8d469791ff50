"""A model's metrics on a data folder, for whatever labels the data has."""

from collections.abc import Callable, Sequence
from functools import partial

from tqdm import tqdm

from ...engine import Captioner
from ..dataset import Sample
from ..families.registry import CALIBRATION_FAMILIES
from .metrics import mean_of
from .results import Captioned, Evaluation


def evaluate(
    captioner: Captioner,
    samples: Sequence[Sample],
    beams: int | None = None,
    corrupt: Callable[[str], str] | None = None,
    robustness: bool = False,
) -> Evaluation:
    """Captions the samples, and returns the metrics of the model's family.

    Frames that fail the suitability check count only in the metrics of refusals. `corrupt` plants grammar errors
    in a caption, to measure a refiner. `robustness` captions each frame again as recordings would change it.
    """
    pipeline = captioner.pipeline
    family = CALIBRATION_FAMILIES[pipeline.manifest.family]
    if family.check_labels:  # before the slow part
        for sample in samples:
            family.check_labels(sample, pipeline.manifest)
    results = captioner.caption_many((sample.frame(pipeline.options) for sample in samples), beams=beams)
    pairs = list(zip(samples, tqdm(results, "evaluate", len(samples), disable=None, leave=False), strict=True))
    evaluation = Evaluation(len(samples), results=[result for _, result in pairs])
    evaluation.add(samples, {"suitable": mean_of([result.status == "ok" for _, result in pairs])})
    suitable = [(sample, result) for sample, result in pairs if result.status == "ok"]
    refused = [(sample, result) for sample, result in pairs if result.status != "ok"]
    recaption = partial(captioner.caption_many, beams=beams) if robustness else None
    family.evaluate(evaluation, Captioned(pipeline, suitable, corrupt, refused, recaption))
    return evaluation
