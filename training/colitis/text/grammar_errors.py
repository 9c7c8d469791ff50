"""Grammar errors, injected into captions for the refiner to correct. None changes what a caption says."""

import re

import numpy as np

from ....engine.families.colitis.text.guard import FUNCTION_WORDS, keeps_meaning

_CONFUSED = {"a": "an", "an": "a", "is": "are", "are": "is", "has": "have", "have": "has", "in": "on", "of": "to"}
_TRIES = 20


def inject_grammar_errors(caption: str, count: int, rng: np.random.Generator) -> str:
    """Returns the caption with up to `count` errors after its grade prefix, which is forced and so never wrong."""
    prefix, _, body = caption.partition(": ")
    words = body.split()
    for _ in range(_TRIES if words else 0):
        changed = _with_error(words, int(rng.integers(len(words))), int(rng.integers(6)))
        if count and changed and changed != words and keeps_meaning(caption, f"{prefix}: {' '.join(changed)}"):
            words, count = changed, count - 1
    return f"{prefix}: {' '.join(words)}"


def _with_error(words: list[str], at: int, kind: int) -> list[str]:
    before, word, after = words[:at], words[at], words[at + 1 :]
    bare = word.rstrip(".,:")
    if kind == 0 and word.lower() in FUNCTION_WORDS:  # dropped
        return before + after
    if kind == 1:  # doubled
        return [*before, bare, word, *after]
    if kind == 2 and after and bare == word:  # out of order
        return [*before, after[0], word, *after[1:]]
    if kind == 3:  # the wrong number, article or preposition
        other = _CONFUSED.get(bare) or (bare[:-1] if re.fullmatch(r"\w{2,}[^su]s", bare) else f"{bare}s")
        return [*before, other + word[len(bare) :], *after]
    if kind == 4:  # a lost capital or stop
        return [*before, bare.lower(), *after]
    return [*before, "the", word, *after] if kind == 5 else words
