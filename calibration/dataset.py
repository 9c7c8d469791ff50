"""A data folder: `labels.csv` beside its images, class sub-folders, or images alone, and any `readings.csv`."""

import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from ..engine.errors import InputError
from ..engine.families.colitis.pipeline import UNUSABLE_VIEWS
from ..engine.families.colitis.text.prompt import BLANK, VALUES, check_findings, finding_name, parse_grade
from ..engine.frames import Frame, only_frame
from ..engine.io.folders import image_files
from .readings import UNCLEAR, Lesions, Reading, read_mask, read_readings, read_views
from .table import existing, find_table, keyword, read_rows

_COLUMNS = ("file", "mes", "mes by", "view", "caption", "mask", "group", "split", "mm per pixel", *VALUES)
_SPLITS = {
    **dict.fromkeys(("train", "training", "train_and_validation_sets"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "validation"),
    **dict.fromkeys(("test", "testing", "test_set"), "test"),
}


@dataclass(frozen=True)
class Sample:
    """One frame of a data folder, with whatever labels it has."""

    file: Path
    mes: tuple[int, ...] = ()  # one score, or the two that an in-between grade spans
    caption: str | None = None
    mask: Path | None = None
    group: str | None = None
    split: str | None = None
    findings: tuple[tuple[str, str], ...] = ()  # as typed, since only a dual-branch model need understand them
    mm_per_pixel: float | None = None
    view: str | None = None
    by_expert: bool = True  # who gave `mes`. Any grade trains, and only an expert's is scored
    readings: tuple[Reading, ...] = ()
    cells: Mapping[str, str] = field(default_factory=dict, compare=False, repr=False)  # its row of labels.csv
    where: str = field(default="", compare=False, repr=False)  # that row's line, for messages

    @property
    def plaque_captions(self) -> list[str]:
        """An IVUS frame's captions, from its largest plaque down."""
        return [text.strip() for text in self.caption.split("|")] if self.caption else []

    def captions_of(self, plaques: int) -> list[str]:
        """Returns `plaque_captions` for a mask with that many plaques. Several must be one for each."""
        if 1 < len(self.plaque_captions) != plaques:
            raise InputError(
                f"{self.where or self.file}: there are {len(self.plaque_captions)} captions, and the mask's plaques "
                f"number {plaques}; give one for each, largest first, or only the largest one's."
            )
        return self.plaque_captions

    def supplied(self) -> dict[str, str]:
        """Returns the findings for a metadata prompt, checked and in their standard spelling."""
        try:
            return check_findings(dict(self.findings))
        except InputError as error:
            raise InputError(f"In the labels of {self.file}, {error}") from None

    def frame(self, takes: Sequence[str]) -> Frame:
        """Reads the frame, with its findings if the model `takes` them. The mask is the answer, so it is left out."""
        frame = replace(only_frame(self.file), findings=self.supplied() if "findings" in takes else None)
        return frame.with_scale(self.mm_per_pixel) if self.mm_per_pixel else frame

    def target(self, labels: Sequence[str]) -> np.ndarray:
        """Returns the share of each label: all zero with no grade, and a half each for a grade between two."""
        target = np.zeros(len(labels), np.float32)
        for score in self.mes:
            holders = [i for i, label in enumerate(labels) if score in (parse_grade(label) or ())]
            if not holders:
                raise InputError(f"{self.file} has MES {score}, which is in none of the labels {list(labels)}.")
            target[holders[0]] += 1 / len(self.mes)
        return target

    def read_mask(self, shape: tuple[int, ...]) -> np.ndarray | None:
        """Returns the lesion mask of a frame of `shape` as booleans, or None if there is none."""
        return read_mask(self.mask, shape) if self.mask else None

    @property
    def usable(self) -> bool:
        """Whether its mucosa can be judged, as far as its labels say."""
        return self.view not in UNUSABLE_VIEWS

    def levels(self, finding: str) -> list[int]:
        """Returns the level that each reader gave a finding."""
        return [level for reading in self.readings if (level := reading.level(finding)) is not None]

    def places(self, kind: str) -> list[Lesions]:
        """Returns where each reader saw that kind of lesion, for those of whom it is known."""
        return [place for reading in self.readings if (place := reading.place(kind))]


def read_samples(folder: Path) -> list[Sample]:
    """Returns a data folder's samples, from its table if it has one, and otherwise from its sub-folders' names.

    A column that is ignored, though its name is one of ours, is noted on standard error.
    """
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder.")
    notes: list[str] = []
    if table := find_table(folder):
        samples, notes = _from_table(table)
    else:
        samples = [_from_folders(folder, file) for file in image_files(folder)]
    if not samples:
        raise InputError(f"{table or folder} holds no images.")
    if table := find_table(folder, "readings.csv"):
        readings, more_notes = read_readings(table)
        if unlisted := readings.keys() - {sample.file for sample in samples}:
            raise InputError(f"{table} has a reading of {min(unlisted)}, which is not among the folder's frames.")
        samples, notes = [_with_readings(s, readings.get(s.file, ())) for s in samples], notes + more_notes
    for note in notes:
        print(note, file=sys.stderr)
    return samples


def _with_readings(sample: Sample, readings: tuple[Reading, ...]) -> Sample:
    """A frame with no view of its own takes its readers', or is unclear if they differ."""
    views = {reading.view for reading in readings if reading.view}
    view = UNCLEAR if len(views) > 1 else next(iter(views), None)
    return replace(sample, readings=readings, view=sample.view or view)


def matching(samples: list[Sample], condition: str) -> list[Sample]:
    """Returns the samples whose row of labels.csv meets a condition such as `source=colitis`."""
    column, _, value = condition.partition("=")
    name, wanted = finding_name(column), keyword(value.strip())
    chosen = [sample for sample in samples if name in sample.cells and keyword(sample.cells[name]) == wanted]
    if not chosen:
        raise InputError(f"No frame's row of labels.csv has `{condition}`; give a column and a value, as COLUMN=VALUE.")
    return chosen


def select(samples: list[Sample], split: str) -> list[Sample]:
    """Returns one split's samples. `all`, or data that names no splits, gives them all."""
    splits = {sample.split for sample in samples}
    if split == "all" or splits == {None}:
        return samples
    split = _split(split) or split
    if split not in splits:
        raise InputError(f"The data has no split `{split}`, only {', '.join(sorted(filter(None, splits)))}.")
    return [sample for sample in samples if sample.split == split]


def _split(text: str) -> str | None:
    name = keyword(text)
    return _SPLITS.get(name, name) or None


def _from_folders(root: Path, file: Path) -> Sample:
    parents = file.relative_to(root).parts[:-1]
    grade = parse_grade(parents[-1]) if parents else None
    split = next((_SPLITS[part.lower()] for part in parents if part.lower() in _SPLITS), None)
    # LIMUC's patient_based_classified_images/<patient>/<Mayo n>/ names the patient above the class.
    patient = grade and len(parents) > 1 and parents[-2].isdigit()
    return Sample(file, grade or (), group=parents[-2] if patient else None, split=split)


def _from_table(table: Path) -> tuple[list[Sample], list[str]]:
    """Returns the samples, and notes on what was ignored."""
    rows = read_rows(table, _COLUMNS)
    views, notes = read_views(table, rows)
    samples: dict[Path, Sample] = {}
    for (where, row), view in zip(rows, views, strict=True):
        mes = row.get("mes", "")
        grade = () if mes.lower() in {*BLANK, "none"} else parse_grade(mes)
        if grade is None:
            raise InputError(f"{where}: `{mes}` is not a grade such as 2 or 0-1 (a spreadsheet may have made a date).")
        file = existing(table.parent, row["file"], where)
        mask = existing(table.parent, row["mask"], where) if row.get("mask") else None
        caption = " ".join(row.get("caption", "").split()) or None
        findings = tuple((name, row[name]) for name in VALUES if row.get(name))
        group, scale = keyword(row.get("group", "")) or None, _scale(row.get("mm per pixel", ""), where)
        sample = Sample(file, grade, caption, mask, group, _split(row.get("split", "")), findings, scale)
        by_expert = keyword(row.get("mes by", "")) in {*BLANK, "expert"}
        sample = replace(sample, view=view, by_expert=by_expert, cells=row, where=where)
        if samples.setdefault(file, sample) != sample:
            raise InputError(f"{where}: {row['file']} is listed twice, with different labels.")
    return list(samples.values()), notes


def _scale(text: str, where: str) -> float | None:
    if text.lower() in BLANK:
        return None
    with suppress(ValueError):
        if 0 < (scale := float(text.replace(",", "."))) <= 1:
            return scale
    raise InputError(f"{where}: mm_per_pixel must be a number above 0 and up to 1, not `{text}`.")
