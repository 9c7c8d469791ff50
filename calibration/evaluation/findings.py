"""The findings that captions state, and their words' regions, against a data folder's readings."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from ...engine.families.colitis.text.findings import mentions
from ...engine.families.colitis.text.observed import FINDING_OF_TERM, LESIONS, LEVELS
from ...engine.frames import read_frame
from ...engine.result import Region, Result
from ..dataset import Sample
from .metrics import Statistic, kappa, mean_of
from .results import Evaluation, Pairs


def add_findings(evaluation: Evaluation, pairs: Pairs, taught: Sequence[str]) -> None:
    """Adds each taught finding's kappa, the unsupported findings, and the lesions' recall and pointing."""
    read = [(sample, result) for sample, result in pairs if sample.usable and any(map(sample.levels, taught))]
    if not read:
        return
    samples = [sample for sample, _ in read]
    readers = sorted({reading.reader for sample in samples for reading in sample.readings})
    kappas, claimed, unsupported = {}, {}, {}
    for name in taught:
        truth = np.array([[_reader_level(sample, reader, name) for reader in readers] for sample in samples])
        if (truth < 0).all():
            continue
        stated = np.array([_stated_level(result, name) for _, result in read])
        kappas[f"{name.replace(' ', '_')}_kappa"] = _mean_kappa(truth, stated)
        claimed[name] = (stated > 0) & (truth.max(1) >= 0)
        unsupported[name] = claimed[name] & (truth.max(1) == 0)
        if name in LESIONS and (agreed := np.flatnonzero((truth != 0).all(1) & (truth.max(1) > 0))).size:
            evaluation.add([samples[row] for row in agreed], {f"{name}_recall": mean_of(stated[agreed] > 0)})
    statistics = kappas | {"mean_finding_kappa": lambda rows: float(np.mean([k(rows) for k in kappas.values()]))}
    statistics["unsupported_findings"] = _share(sum(unsupported.values()), sum(claimed.values()))
    statistics |= {f"unsupported_{k}": _share(unsupported[k], claimed[k]) for k in LESIONS if k in claimed}
    evaluation.add(samples, statistics)
    _add_pointing(evaluation, read)


def _reader_level(sample: Sample, reader: str, finding: str) -> int:
    """Returns -1 where that reader gave none."""
    level = next((reading.level(finding) for reading in sample.readings if reading.reader == reader), None)
    return -1 if level is None else level


def _stated_level(result: Result, finding: str) -> int:
    """Returns -1 where the caption omits it."""
    word = (result.observed or {}).get(finding)
    return LEVELS[finding].index(word) if word else -1


def _mean_kappa(truth: np.ndarray, stated: np.ndarray) -> Statistic:
    """Takes (frames, readers) levels. An omitted finding counts as the level farthest from the reader's."""
    given = np.where(stated[:, None] >= 0, stated[:, None], np.where(truth == 2, 0, 2))

    def statistic(rows: np.ndarray) -> float:
        columns = zip(truth[rows].T, given[rows].T, strict=True)
        return float(np.nanmean([kappa(read[read >= 0], said[read >= 0]) for read, said in columns]))

    return statistic


def _share(part: np.ndarray | int, whole: np.ndarray | int) -> Statistic:
    return lambda rows: np.asarray(part)[rows].sum() / np.asarray(whole)[rows].sum()


def lesion_words(result: Result) -> dict[str, Region | None]:
    """Returns the region of the first word that asserts each kind of lesion in a caption."""
    ends, found = list(accumulate(len(token.text) for token in result.tokens)), {}
    for mention in sorted(mentions(result.caption or ""), key=lambda mention: mention.span, reverse=True):
        kind = FINDING_OF_TERM.get(mention.term, "")
        if mention.asserted and kind in LESIONS and (result.observed or {}).get(kind) not in (None, "none"):
            index = result.tokens[np.searchsorted(ends, mention.span[0], "right")].region
            found[kind] = None if index is None else result.regions[index]
    return found


def _add_pointing(evaluation: Evaluation, pairs: Pairs) -> None:
    """The pointing game, for each lesion that a caption states and a reader marked. A word with no region misses."""
    rows = []
    for sample, result in pairs:
        for kind, region in lesion_words(result).items():
            if places := [place for place in sample.places(kind) if place.boxes or place.mask]:
                marked = np.logical_or.reduce([place.draw(read_frame(sample.file).shape) for place in places])
                left, top, right, bottom = region.box if region else (0, 0, 0, 0)
                hit = bool(region and marked[(top + bottom) // 2, (left + right) // 2])
                rows.append((sample, {"pointing": float(hit), f"{kind}_pointing": float(hit)}))
    evaluation.add_means(rows)
