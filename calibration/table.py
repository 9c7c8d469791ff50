"""A data folder's CSV tables, as spreadsheets really save them."""

import csv
import io
from collections.abc import Sequence
from pathlib import Path
from unicodedata import normalize

from ..engine.errors import InputError
from ..engine.families.colitis.text.prompt import finding_name

Row = tuple[str, dict[str, str]]  # where it stands, for messages, and its cells by column, in lower case with spaces


def find_table(folder: Path, name: str = "labels.csv") -> Path | None:
    """Returns the folder's table of that name, in any letter case, or None."""
    return next((path for path in folder.iterdir() if path.name.lower() == name), None)


def keyword(text: str) -> str:
    """Returns a word in one spelling, however it was typed: a spreadsheet turns patient 12 into 12.0."""
    return normalize("NFKC", text).lower().removesuffix(".0").rstrip(".")


def read_rows(table: Path, columns: Sequence[str]) -> list[Row]:
    """Returns the rows below the header, which is the first row with a `file` column. `columns` may not repeat."""
    try:
        text = table.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{table} is not UTF-8 text; save it as CSV UTF-8.") from None
    for delimiter in ",;\t|":
        names = (cell.strip().strip('"').lower() for line in text.splitlines() for cell in line.split(delimiter))
        if "file" not in names:
            continue
        # Strict, or one stray quote would swallow the rows below it.
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
        try:
            lines = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
        except csv.Error as error:
            raise InputError(f"{table}, line {reader.line_num}: a quote is unclosed or misplaced ({error}).") from None
        lowered = [[finding_name(cell) for cell in cells] for _, cells in lines]
        start = next((index for index, cells in enumerate(lowered) if "file" in cells), None)
        if start is None:
            continue
        header, rows = lowered[start], []
        if repeated := [name for name in columns if header.count(name) > 1]:
            raise InputError(f"{table} has two `{repeated[0]}` columns.")
        for (line, cells), lower in zip(lines[start + 1 :], lowered[start + 1 :], strict=True):
            if any(cells[len(header) :]):
                raise InputError(
                    f"{table}, line {line} has more cells than the header; quote text that holds `{delimiter}`."
                )
            if any(cells) and lower != header:
                rows.append((f"{table}, line {line}", {"file": ""} | dict(zip(header, cells, strict=False))))
        return rows
    raise InputError(f"{table} has no header row with a `file` column.")


def existing(folder: Path, name: str, where: str) -> Path:
    path = folder / name.replace("\\", "/")
    if not path.is_file():
        raise InputError(f"{where}: there is no file `{name}` in {folder}.")
    return path
