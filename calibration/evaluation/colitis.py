"""The colitis families' results against a data folder's views, grades, findings, masks and captions."""

from collections.abc import Callable, Sequence

import numpy as np

from ...engine.bundle.manifest import Manifest
from ...engine.families.colitis.dual import DualPipeline
from ...engine.families.colitis.pipeline import UNUSABLE_VIEWS, USABLE
from ...engine.families.colitis.text.descriptions import POSITIONS, grade_prefix
from ...engine.families.colitis.text.findings import findings
from ...engine.families.colitis.text.observed import FINDING_OF_TERM
from ...engine.families.colitis.text.prompt import parse_grade, without_reported
from ...engine.families.regions import fill
from ...engine.frames import Frame, read_frame
from ...engine.result import Result
from ..dataset import Sample
from .findings import add_findings
from .metrics import Statistic, kappa, mean_of, overlap
from .recordings import dimmed, h264, with_thumbnail
from .results import Captioned, Evaluation, Pairs


def check_grades(sample: Sample, manifest: Manifest) -> None:
    """Raises an InputError if the sample's grade is in none of the model's labels."""
    sample.target(manifest.labels)


def evaluate_colitis(evaluation: Evaluation, captioned: Captioned) -> None:
    """Adds the metrics of views, grades, findings, regions and captions that the labels allow."""
    manifest = captioned.pipeline.manifest
    _add_views(evaluation, [*captioned.pairs, *captioned.refused])
    _add_grades(evaluation, captioned.pairs, manifest.labels)
    add_findings(evaluation, captioned.pairs, manifest.model.get("findings", ()))
    evaluation.add_means([(sample, _consistency(result)) for sample, result in captioned.pairs if result.observed])
    _add_regions(evaluation, captioned.pairs)
    _add_captions(evaluation, captioned.pairs)
    _add_robustness(evaluation, captioned)


def evaluate_dual(evaluation: Evaluation, captioned: Captioned) -> None:
    """Adds the colitis metrics, and the share of captions with planted grammar errors that the refiner restores."""
    evaluate_colitis(evaluation, captioned)
    if captioned.corrupt is None:
        return
    assert isinstance(captioned.pipeline, DualPipeline)
    rows: list[tuple[Sample, dict[str, float]]] = []
    for sample, result in captioned.pairs:
        if result.caption and (corrupted := captioned.corrupt(result.caption)) != result.caption:
            rows.append((sample, {"refiner_mends": captioned.pipeline.refine(corrupted) == result.caption}))
    evaluation.add_means(rows)


def finding_statistics(captions: Sequence[str], references: Sequence[str]) -> dict[str, Statistic]:
    """Returns the F1 of the findings that captions name, and the share of those that their references lack."""
    found = [(findings(caption), findings(reference)) for caption, reference in zip(captions, references, strict=True)]
    shared, claimed, true = np.array([[len(ours & theirs), len(ours), len(theirs)] for ours, theirs in found], float).T
    return {
        "finding_f1": lambda rows: 2 * shared[rows].sum() / (claimed[rows].sum() + true[rows].sum()),
        "hallucination_rate": lambda rows: 1 - shared[rows].sum() / claimed[rows].sum(),
    }


def _add_views(evaluation: Evaluation, pairs: Pairs) -> None:
    rows = []
    for sample, result in pairs:
        scores: dict[str, float] = {}
        if sample.view == USABLE:
            scores["usable_graded"] = result.status == "ok"
        if sample.view in UNUSABLE_VIEWS:
            scores[f"{sample.view}_refused"] = result.status != "ok"
            if result.status != "ok":
                scores["right_reason"] = result.reason == UNUSABLE_VIEWS[sample.view]
        if sample.view == "polyp" or (sample.view and sample.mes == (0,)):
            scores["no_colitis_called_2_or_3"] = bool(result.grade and min(parse_grade(result.grade.label) or [0]) >= 2)
        rows.append((sample, scores))
    evaluation.add_means(rows)


def _consistency(result: Result) -> dict[str, float]:
    complete = result.finish_reason == "end" and all((result.observed or {}).values())
    return {"every_finding_stated": complete, "conflicts": bool(result.conflicts)}


def _add_robustness(evaluation: Evaluation, captioned: Captioned) -> None:
    """Adds, for each change to the usable frames, the share that is then refused, and the share of grades that move."""
    pairs = [(sample, result) for sample, result in captioned.pairs if sample.usable]
    if captioned.recaption is None or not pairs:
        return
    others = [pairs[index][0].file for index in np.random.default_rng(0).permutation(len(pairs))]
    changes: dict[str, Callable[[np.ndarray, int], np.ndarray]] = {
        "thumbnail": lambda frame, row: with_thumbnail(frame, read_frame(others[row])),
        "third_exposure": lambda frame, row: dimmed(frame, 1 / 3),
        "h264": lambda frame, row: h264(frame, crf=28),
    }
    for name, change in changes.items():
        frames = (Frame(change(read_frame(sample.file), row)) for row, (sample, _) in enumerate(pairs))
        rows = []
        for (sample, before), after in zip(pairs, captioned.recaption(frames), strict=True):
            scores: dict[str, float] = {f"{name}_refused": after.status != "ok"}
            if before.grade and after.grade:
                scores[f"{name}_grade_changed"] = before.grade.label != after.grade.label
            rows.append((sample, scores))
        evaluation.add_means(rows)


def _add_grades(evaluation: Evaluation, pairs: Pairs, labels: Sequence[str]) -> None:
    """Scores the experts' grades, other than those between two labels."""
    graded = [(s, r.grade.label) for s, r in pairs if r.grade and s.by_expert and s.target(labels).max() == 1]
    if not graded:
        return
    truth = np.array([sample.target(labels).argmax() for sample, _ in graded])
    predicted = np.array([labels.index(label) for _, label in graded])
    statistics = {
        "accuracy": mean_of(truth == predicted),
        "quadratic_kappa": lambda rows: kappa(truth[rows], predicted[rows]),
    }
    evaluation.add([sample for sample, _ in graded], statistics)
    for index, label in enumerate(labels):
        if (members := np.flatnonzero(truth == index)).size:
            evaluation.add([graded[i][0] for i in members], {f"recall_{label}": mean_of(predicted[members] == index)})
            counts = np.bincount(predicted[members], minlength=len(labels)).tolist()
            evaluation.confusion[label] = dict(zip(labels, counts, strict=True))


def _add_regions(evaluation: Evaluation, pairs: Pairs) -> None:
    placed = {sample: agrees for sample, result in pairs if (agrees := _positions_agree(result)) is not None}
    if placed:
        evaluation.add(list(placed), {"position_agreement": mean_of(list(placed.values()))})

    scores = {}
    for sample, result in pairs:
        mask = sample.read_mask(read_frame(sample.file).shape) if sample.mask else None
        if mask is not None and mask.any():  # a normalised map peaks somewhere even where there is no lesion
            scores[sample] = overlap(mask, fill(result.regions, mask.shape))
    if scores:
        dice, iou = zip(*scores.values(), strict=True)
        evaluation.add(list(scores), {"dice": mean_of(dice), "iou": mean_of(iou)})


def _positions_agree(result: Result) -> bool | None:
    """Whether each position in a template caption is that of its kind's heaviest region. None if it names none."""
    heaviest = {region.kind: region.position for region in reversed(result.regions)}
    checks = []
    for sentence in without_reported(result.caption or "").split(". "):
        for position in POSITIONS:
            if f"the {position} of the field" in sentence:
                checks.append([position] == [region.position for region in result.regions[:1]])
            elif result.observed and sentence.rstrip(".").endswith(f" in the {position}"):
                checks += [heaviest.get(FINDING_OF_TERM.get(term, "")) == position for term in findings(sentence)]
    return all(checks) if checks else None


def _add_captions(evaluation: Evaluation, pairs: Pairs) -> None:
    rows = []
    for sample, result in pairs:
        if sample.caption and result.caption and result.grade:
            # The forced prefix is the engine's own; it is scored only against a reference that has one.
            prefix = "" if sample.caption.startswith("MES ") else grade_prefix(result.grade.label)
            rows.append((sample, result.caption.removeprefix(prefix), sample.caption))
    if rows:
        evaluation.add_text_metrics(rows)
        samples, captions, references = zip(*rows, strict=True)
        evaluation.add(samples, finding_statistics(captions, references))
