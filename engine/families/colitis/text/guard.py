"""The refiner's guard: it may mend grammar, and nothing else."""

import re
from itertools import groupby

from .findings import findings
from .observed import observed

# No word here can assert, negate, grade or place a finding.
FUNCTION_WORDS = frozenset(
    {"a", "an", "the", "of", "in", "on", "at", "to", "and", "there", "it", "its"}
    | {"is", "are", "was", "were", "be", "been", "has", "have"}
)
_WORD = re.compile(r"\d+(?:[-.]\d+)?|[^\W\d_]+")
_NEGATIONS = frozenset({"no", "not", "without"})


def keeps_meaning(raw: str, refined: str) -> bool:
    """Every other word must stay, in order, so a grade or a finding outside our vocabulary is safe too."""
    return all(meaning(raw) == meaning(refined) for meaning in (_content, findings, observed))


def _content(text: str) -> list[str]:
    words = [word.removesuffix("s") for word in _WORD.findall(text.lower()) if word not in FUNCTION_WORDS]
    # A stutter counts once, but two negations are not one.
    return [kept for word, run in groupby(words) for kept in (run if word in _NEGATIONS else [word])]
