"""Options as people type them, on the command line or in a request."""

import math
from argparse import ArgumentTypeError
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ..engine.sampling import Every


_MAX_THREADS, _MAX_BATCH, _MAX_RATE = 256, 1024, 10_000


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"`{text}` is not a whole number above 0")
    return int(text)


def amount(text: str) -> float:
    try:
        if 1e-6 <= float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise ArgumentTypeError(f"`{text}` is not a number above 0")


def threads(text: str) -> int:
    return _at_most(positive(text), _MAX_THREADS)


def batch(text: str) -> int:
    return _at_most(positive(text), _MAX_BATCH)


def rate(text: str) -> float:
    return _at_most(amount(text), _MAX_RATE)


def _at_most[Number: (int, float)](value: Number, limit: int) -> Number:
    if value > limit:
        raise ArgumentTypeError(f"{value:g} is over the limit of {limit:,}")
    return value


def list_of[Number: (int, float)](item: Callable[[str], Number]) -> Callable[[str], list[Number]]:
    """Returns a reader of such items with commas between them."""
    return lambda text: [item(part.strip()) for part in text.strip(", ").split(",")]


def every(text: str) -> "Every":
    from ..engine.sampling import Every

    try:
        if text.endswith("s"):
            return Every(seconds=float(text[:-2]) / 1000 if text.endswith("ms") else float(text[:-1]))
        return Every(int(text))
    except ValueError:
        raise ArgumentTypeError(f"`{text}` is neither frames, such as 10, nor seconds, such as 0.5s") from None


def overlays(text: str) -> int | None:
    if text != "all" and not text.isdecimal():
        raise ArgumentTypeError(f"`{text}` is neither a whole number nor `all`")
    return None if text == "all" else int(text)


def finding(text: str) -> tuple[str, str]:
    name, _, value = (part.strip() for part in text.partition("="))
    if not (name and value):
        raise ArgumentTypeError(f"`{text}` is not NAME=VALUE")
    return name, value


def parse_findings(text: str) -> dict[str, str] | None:
    """Takes findings such as `bleeding=yes,mes=2`, and raises `InputError` for what is not."""
    from ..engine import InputError

    try:
        pairs = [finding(pair) for pair in text.split(",") if pair.strip()]
    except ArgumentTypeError as error:
        raise InputError(f"{error}.") from None
    if len(dict(pairs)) < len(pairs):
        raise InputError("Give each finding once.")
    return dict(pairs) or None


def port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise ArgumentTypeError(f"`{text}` is not a port, from 0 to 65535")
    return int(text)
