"""The list of everything in a study: each recording, each still, and each file that was passed over."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from heapq import nlargest
from typing import Any

from ....engine import Result
from ..reporter import Reporter
from ..series import Point, Series
from ..study import Study
from ..text import printable

MAX_ROWS = 20_000
_UNJUDGED = {"unsuitable": "unsuitable", "error": "unreadable"}


@dataclass(frozen=True)
class _Entry:
    sort_key: tuple[float, ...]
    series: Series
    still: Point | None  # None stands for the whole of a recording


def listing(study: Study, result: Callable[[Point], Result], reporter: Reporter) -> dict[str, Any]:
    """Returns the rows, the worst first, and how many there are in all."""
    entries = list(_entries(study))
    rows = [_row(entry, result, reporter) for entry in nlargest(MAX_ROWS, entries, key=lambda entry: entry.sort_key)]
    rows += [
        {"name": printable(str(path)), "result": "passed over", "detail": f"{why[0].upper()}{why[1:]}."}
        for path, why in study.passed_over[: MAX_ROWS - len(rows)]
    ]
    return {"rows": rows, "total": len(entries) + len(study.passed_over)}


def _entries(study: Study) -> Iterator[_Entry]:
    for series in study.series:
        if series.recording:
            yield _Entry(series.rank() if series.judged else (), series, None)
        else:
            yield from (_Entry(series.sort_key(point), series, point) for point in series.ordered)


def _row(entry: _Entry, result: Callable[[Point], Result], reporter: Reporter) -> dict[str, Any]:
    series, still = entry.series, entry.still
    if still is None:
        first = series.points[0]
        detail = result(first).reason if len(series.points) == 1 and not series.judged else series.conclusions()[0]
        verdict = series.result() if series.judged else "not judged"
        return {
            "name": printable(series.name),
            "result": verdict,
            "detail": printable(detail or ""),
            "series": first.ref,
        }
    found = result(still)
    name = series.title(still)
    if series.sources:
        name = str(series.sources[still.number].path.parent / name)
    return {
        "name": printable(name),
        "result": _UNJUDGED.get(found.status) or reporter.verdict(found),
        "detail": printable(found.caption or found.reason or ""),
        "card": still.ref,
    }
