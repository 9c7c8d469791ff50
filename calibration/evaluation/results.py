"""What a family's evaluator is given, and the metrics that it fills in."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from ...engine import Result
from ...engine.frames import Frame
from ...engine.runtime.pipeline import Pipeline
from ..dataset import Sample
from .metrics import Estimate, Statistic, bootstrap, mean_of
from .text_metrics import caption_statistics

Pairs = Sequence[tuple[Sample, Result]]


@dataclass(frozen=True)
class Captioned:
    """A model's results on a data folder."""

    pipeline: Pipeline
    pairs: Pairs  # of the frames that passed the suitability check
    corrupt: Callable[[str], str] | None  # plants grammar errors in a caption
    refused: Pairs = ()
    recaption: Callable[[Iterable[Frame]], Iterator[Result]] | None = None  # given if robustness is to be measured


@dataclass(frozen=True)
class Evaluation:
    frames: int
    metrics: dict[str, Estimate] = field(default_factory=dict)
    confusion: dict[str, dict[str, int]] = field(default_factory=dict)  # labelled grade, then predicted
    results: list[Result] = field(default_factory=list)  # each frame's
    statistics: dict[str, tuple[Sequence[Sample], Statistic]] = field(default_factory=dict)  # behind each metric

    def add(self, samples: Sequence[Sample], statistics: dict[str, Statistic]) -> None:
        """Adds each statistic, whose rows are `samples`, with its bootstrap interval."""
        for name, statistic in statistics.items():
            self.metrics[name], self.statistics[name] = bootstrap(statistic, _groups(samples)), (samples, statistic)

    def minus(self, other: "Evaluation") -> dict[str, Estimate]:
        """Returns each metric less another model's, with a paired interval, on the frames that both were scored on."""
        differences = {}
        for name in (name for name in self.statistics if name in other.statistics):
            if difference := _paired(*self.statistics[name], *other.statistics[name]):
                differences[name] = difference
        return differences

    def add_means(self, rows: Sequence[tuple[Sample, dict[str, float]]]) -> None:
        """Adds the mean of each named score, over the rows that have it."""
        for name in dict.fromkeys(name for _, scores in rows for name in scores):
            samples, values = zip(*((sample, scores[name]) for sample, scores in rows if name in scores), strict=True)
            self.add(samples, {name: mean_of(values)})

    def add_text_metrics(self, rows: Sequence[tuple[Sample, str, str]]) -> None:
        """Adds the caption metrics of one or more rows, each a sample, a caption and its reference."""
        samples, captions, references = zip(*rows, strict=True)
        self.add(samples, caption_statistics(captions, references))


def _groups(samples: Sequence[Sample]) -> list[str]:
    return [sample.group or str(sample.file) for sample in samples]


def _paired(ours: Sequence[Sample], first: Statistic, theirs: Sequence[Sample], second: Statistic) -> Estimate | None:
    """Both statistics get the same resamples of frames. A frame may have several rows, such as one for each lesion."""
    their_files = {sample.file for sample in theirs}
    frames = list({sample.file: sample for sample in ours if sample.file in their_files}.values())
    if not frames:
        return None
    number = {sample.file: index for index, sample in enumerate(frames)}
    frame_of = [np.array([number.get(sample.file, len(frames)) for sample in rows]) for rows in (ours, theirs)]

    def difference(drawn: np.ndarray) -> float:
        counts = np.bincount(drawn, minlength=len(frames) + 1)  # the last is for rows that the other model lacks
        rows = [np.repeat(np.arange(len(numbers)), counts[numbers]) for numbers in frame_of]
        return first(rows[0]) - second(rows[1])

    return bootstrap(difference, _groups(frames))
