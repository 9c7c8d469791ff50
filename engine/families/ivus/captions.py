"""Template captions for plaques."""

import re

from .fields import Arc
from .vessel import extent, position

ECHOES = ("dark", "intermediate", "bright", "mixed")
_HOURS = ("one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve")


def plaque_caption(echo: str, shadow: bool, arc: Arc, spelt: bool = True) -> str:
    """Returns a plaque's echo appearance, position and extent. `spelt` writes an hour as a word, which is one token."""
    where = re.sub(r"\d+", lambda hour: _HOURS[int(hour[0]) - 1], position(arc)) if spelt else position(arc)
    return f"Plaque with {echo} echoes and {'a' if shadow else 'no'} shadow, {where}, over {extent(arc)}."


def plaque_templates() -> list[str]:
    """Returns a template caption for every arc."""
    spans = [(start, hours) for start in range(1, 13) for hours in range(13)]
    arcs = [Arc(start, (start + hours - 1) % 12 + 1, 30 * hours) for start, hours in spans]
    return [plaque_caption(ECHOES[index % 4], index % 3 == 0, arc) for index, arc in enumerate(arcs)]
