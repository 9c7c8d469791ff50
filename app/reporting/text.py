"""Formatting for numbers and names, and messages on standard error."""

import sys
from collections.abc import Iterable, Mapping

from ...engine import Captioner
from ...engine.result import NOTICE


def printable(text: str) -> str:
    """Returns the text with unprintable characters escaped: a file's name may hold terminal escapes."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def as_phrase(sentence: str) -> str:
    """Returns a sentence with no capital and no full stop, as remarks are."""
    return sentence[0].lower() + sentence[1:].rstrip(".")


def as_sentences(phrases: Iterable[str]) -> str:
    """Returns remarks as sentences."""
    return " ".join(f"{phrase[0].upper()}{phrase[1:]}." for phrase in phrases)


def clock(seconds: float) -> str:
    """Returns seconds as minutes, seconds and tenths, such as `1:05.2`."""
    minutes, tenths = divmod(round(10 * seconds), 600)
    return f"{minutes}:{tenths / 10:04.1f}"


def area(pixels: int, mm2: float | None) -> str:
    """Returns an area in square millimetres where it is known, and otherwise in pixels."""
    return f"{pixels:,} px" if mm2 is None else f"{mm2:.2f} mm²"


def tell(message: str) -> None:
    """Prints a message on standard error, which keeps standard output for results."""
    print(printable(message), file=sys.stderr)


def setup_of(captioner: Captioner) -> str:
    """Returns the model, precision, back end and device in words."""
    backend = captioner.backend
    return f"{captioner.bundle.manifest.name}, {backend.precision}, {backend.name} on {backend.device}"


def sign_off(setup: str, statuses: Mapping[str, int]) -> None:
    """Prints a run's last line: the frames by status, the setup and the notice."""
    counts = ", ".join(f"{n} {status}" for status, n in statuses.items()) or "No frames"
    tell(f"{counts} ({setup}). {NOTICE}")
