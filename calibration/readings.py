"""`readings.csv`: what one or more readers saw in each frame, and where."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..engine.errors import InputError
from ..engine.families.colitis.pipeline import UNUSABLE_VIEWS, USABLE
from ..engine.families.colitis.text.observed import LESIONS, LEVELS
from ..engine.families.colitis.text.prompt import BLANK
from ..engine.frames import read_frame
from .table import Row, existing, keyword, read_rows

UNCLEAR = "unclear"  # the readers differ, so the view is neither learnt nor scored
VIEWS = (USABLE, *UNUSABLE_VIEWS, UNCLEAR)
_PLACES = tuple(f"{kind} {form}" for kind in LESIONS for form in ("boxes", "mask"))
_COLUMNS = ("file", "reader", "view", *LEVELS, *_PLACES)
_SPELLINGS = {"no": "none", "erosion": "erosions", "ulcer": "ulcers"}

PercentBox = tuple[float, ...]  # x0, y0, x1, y1, in percent of the whole frame


@dataclass(frozen=True)
class Lesions:
    """Where one reader saw one kind of lesion."""

    kind: str
    boxes: tuple[PercentBox, ...] = ()
    mask: Path | None = None

    def draw(self, shape: tuple[int, ...]) -> np.ndarray:
        """Returns the pixels that the lesions cover in a frame of `shape`, as booleans."""
        pixels = read_mask(self.mask, shape) if self.mask else np.zeros(shape[:2], bool)
        for box in self.boxes:
            left, top, right, bottom = np.array(box) * [shape[1], shape[0], shape[1], shape[0]] / 100
            pixels[int(top) : int(np.ceil(bottom)), int(left) : int(np.ceil(right))] = True
        return pixels


@dataclass(frozen=True)
class Reading:
    """One reader's findings in one frame."""

    reader: str
    view: str | None = None
    levels: tuple[tuple[str, int], ...] = ()  # each finding that was read, and its index in LEVELS
    lesions: tuple[Lesions, ...] = ()

    def level(self, finding: str) -> int | None:
        return dict(self.levels).get(finding)

    def place(self, kind: str) -> Lesions | None:
        """Returns where that kind of lesion lies: nowhere if the reader saw none, and None if that is not known."""
        marked = next((lesions for lesions in self.lesions if lesions.kind == kind), None)
        return Lesions(kind) if self.level(kind) == 0 else marked


def read_mask(file: Path, shape: tuple[int, ...]) -> np.ndarray:
    """Returns the mask of a frame of `shape` as booleans. The file may hold 0 and 1, or 0 and 255 with JPEG ripples."""
    mask = read_frame(file).max(2)
    if mask.shape != shape[:2]:
        raise InputError(f"{file} is not the size of its frame, {shape[1]} x {shape[0]}.")
    return mask > (mask.max() // 8)


def read_readings(table: Path) -> tuple[dict[Path, tuple[Reading, ...]], list[str]]:
    """Returns each frame's readings in the order of the readers' names, and notes on what was ignored."""
    rows = read_rows(table, _COLUMNS)
    if rows and not any(name in cells for _, cells in rows for name in ("view", *LEVELS)):
        raise InputError(f"{table} has no column of findings; they are {', '.join(LEVELS)}.")
    views, notes = read_views(table, rows)
    by_file: defaultdict[Path, dict[str, Reading]] = defaultdict(dict)
    for (where, cells), view in zip(rows, views, strict=True):
        levels = {name: _level(name, cells[name], where) for name in LEVELS if cells.get(name, "").lower() not in BLANK}
        lesions = [found for kind in LESIONS if (found := _lesions(kind, cells, table.parent, where))]
        for marked in lesions:
            if not levels.get(marked.kind) and not (marked.kind in levels and not marked.boxes):  # a mask may be empty
                raise InputError(f"{where}: {marked.kind} is marked in the frame, but its level is none or blank.")
        reading = Reading(keyword(cells.get("reader", "")), view, tuple(levels.items()), tuple(lesions))
        if by_file[existing(table.parent, cells["file"], where)].setdefault(reading.reader, reading) != reading:
            raise InputError(f"{where}: {cells['file']} has two different readings; name each one's `reader`.")
    return {file: tuple(found[name] for name in sorted(found)) for file, found in by_file.items()}, notes


def read_views(table: Path, rows: list[Row]) -> tuple[list[str | None], list[str]]:
    """Returns each row's view, and a note if the `view` column means something else, such as the scope's direction."""
    words = [keyword(cells.get("view", "")) for _, cells in rows]
    views = [None if word in BLANK else word for word in words]
    unknown = [(where, view) for (where, _), view in zip(rows, views, strict=True) if view and view not in VIEWS]
    if not unknown:
        return views, []
    if USABLE in views:
        raise InputError(f"{unknown[0][0]}: a view is one of {', '.join(VIEWS)}, not `{unknown[0][1]}`.")
    return [None] * len(rows), [f"The `view` column of {table} is ignored: its values are not {', '.join(VIEWS)}."]


def _level(finding: str, text: str, where: str) -> int:
    word = _SPELLINGS.get(keyword(text), keyword(text))
    if word not in LEVELS[finding]:
        raise InputError(f"{where}: {finding} is one of {', '.join(LEVELS[finding])}, not `{text}`.")
    return LEVELS[finding].index(word)


def _lesions(kind: str, cells: dict[str, str], folder: Path, where: str) -> Lesions | None:
    boxes, mask = (cells.get(f"{kind} {form}", "") for form in ("boxes", "mask"))
    parts = [] if boxes.lower() in {*BLANK, "none"} else [part for part in boxes.split(";") if part.strip()]
    file = None if mask.lower() in BLANK else existing(folder, mask, where)
    return Lesions(kind, tuple(_box(part, where) for part in parts), file) if parts or file else None


def _box(text: str, where: str) -> PercentBox:
    numbers = text.split() if len(text.split()) == 4 else text.split(",")
    with suppress(ValueError):
        left, top, right, bottom = (float(number.strip(", ").replace(",", ".")) for number in numbers)
        if 0 <= left < right <= 100 and 0 <= top < bottom <= 100 and max(right, bottom) > 1:
            return left, top, right, bottom
    raise InputError(
        f"{where}: a box is `x0 y0 x1 y1` in percent of the frame, such as `10 20 45 60`, and not in pixels or "
        f"fractions; this one is `{text.strip()}`."
    )
