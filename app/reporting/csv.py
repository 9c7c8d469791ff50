"""Records as rows of a spreadsheet."""

import csv
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TextIO

from ...engine.files import atomic
from .reporter import Reporter

_FORMULA = ("=", "+", "-", "@", "\t", "\r", "\n")
_FIRST = ("source", "frame", "time_s", "status", "reason")
_LAST = ("regions", "caption", "overlay", "model", "notice", "finish_reason", "caveat", "sampling")


class Table:
    """The layout of `results.csv` for one model: the shared columns, with its family's between them."""

    def __init__(self, reporter: Reporter, labels: Sequence[str]) -> None:
        self._reporter = reporter
        self.columns = [*_FIRST, *reporter.columns(labels), *_LAST]

    def writer(self, file: TextIO) -> "csv.DictWriter[str]":
        """Writes the header to a file, and returns the writer for what `row` gives."""
        rows = csv.DictWriter(file, self.columns, extrasaction="ignore")
        rows.writeheader()
        return rows

    def row(self, record: dict[str, Any]) -> dict[str, Any]:
        """Returns a record's cells by column. It may hold more than the columns."""
        values = record | self._reporter.cells(record)
        values |= {
            "regions": len(record["regions"]),
            "model": record["model"].get("name"),
            "notice": record["model"].get("notice"),
            "caveat": record["model"].get("caveat"),
        }
        return _cells(values)


def write_rows(path: Path, rows: Sequence[dict[str, Any]]) -> None:
    """Writes any table, with a column for each key that a row has."""
    with atomic(path) as partial, partial.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.DictWriter(file, list(dict.fromkeys(name for row in rows for name in row)))
        writer.writeheader()
        writer.writerows(map(_cells, rows))


def _cells(values: dict[str, Any]) -> dict[str, Any]:
    return {name: _as_text(value) if isinstance(value, str) else value for name, value in values.items()}


def _as_text(value: str) -> str:
    """Puts an apostrophe before text that a spreadsheet would run. In some locales a semicolon starts a cell too."""
    return ";".join(f"'{part}" if part.lstrip(' "').startswith(_FORMULA) else part for part in value.split(";"))
