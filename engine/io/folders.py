"""The files under a folder. Links are followed, each file comes once, and nothing is left out without a reason."""

import os
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ..errors import InputError
from .signatures import kind_of

IMAGE_SUFFIXES = frozenset({".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".tif", ".tiff", ".webp"})
HIDDEN, REPEATED = "hidden", "listed already under another path"


@dataclass(frozen=True, slots=True)
class Entry:
    """A regular file, or else anything that is left out or cannot be read."""

    path: Path
    passed_over: str | None = None  # why it is left out
    problem: str | None = None  # why it cannot be read, as a sentence


def walk(folder: Path, seen: set[str]) -> list[Entry]:
    """Returns a folder's entries at every depth, sorted. `seen` holds the real paths met so far, and gains these.

    Links are followed last, so that a file which also lies in the folder itself goes by its own name.
    """
    entries, waiting = [], deque([(folder, os.path.realpath(folder))])
    while waiting:
        path, real = waiting.popleft()
        if real in seen:
            entries.append(Entry(path, passed_over=REPEATED))
            continue
        seen.add(real)
        try:
            if not path.is_dir():
                entries.append(_file(path))
                continue
            children = sorted(os.scandir(path), key=lambda child: child.name)
        except OSError as error:
            entries.append(Entry(path, problem=f"{path} cannot be read: {str(error.strerror).lower()}."))
            continue
        for child in children:
            if child.name.startswith("."):  # such as macOS's `._a.jpg`
                entries.append(Entry(path / child.name, passed_over=HIDDEN))
            elif child.is_symlink():
                waiting.append((path / child.name, os.path.realpath(child)))
            else:
                waiting.appendleft((path / child.name, f"{real.rstrip(os.sep)}{os.sep}{child.name}"))
    return sorted(entries, key=lambda entry: entry.path)


def _file(path: Path) -> Entry:
    if path.is_file():
        return Entry(path)
    path.stat()  # raises for a link that leads nowhere
    return Entry(path, problem=f"{path} is a pipe or a device, which is read only where it is named itself.")


def image_files(folder: Path) -> Iterator[Path]:
    """Yields the images under a folder, by their names or their content. What cannot be read raises `InputError`."""
    for entry in walk(folder, set()):
        if entry.problem:
            raise InputError(entry.problem)
        if not entry.passed_over and (entry.path.suffix.lower() in IMAGE_SUFFIXES or _holds_image(entry.path)):
            yield entry.path


def _holds_image(path: Path) -> bool:
    with path.open("rb") as file:
        return kind_of(file) == "image"
