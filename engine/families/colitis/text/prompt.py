"""Findings that a caller supplies to the dual-branch model, and its prompt."""

import re
from collections.abc import Mapping

from ....errors import InputError

_LEVELS = ("no", "yes", "mild", "moderate", "severe")
VALUES = {
    "vascular pattern": ("normal", "reduced", "obliterated"),
    **dict.fromkeys(("bleeding", "erythema", "friability", "ulceration"), _LEVELS),
}
GRADE = "mes"  # shown beside the predicted grade, and never put in the prompt
BLANK = frozenset({"", "na", "n/a", "nan", "null", "-"})
_NAMES = {"ulcer": "ulceration", "ulcers": "ulceration"}
_LEVEL_WORDS = {
    **dict.fromkeys(("false", "0", "n", "none", "absent"), "no"),
    **dict.fromkeys(("true", "1", "y", "present"), "yes"),
    "marked": "severe",
}
_PATTERN_WORDS = {"intact": "normal", "decreased": "reduced", "absent": "obliterated", "lost": "obliterated"}
_REPORTED = re.compile(r"\s*Report.*", re.DOTALL)
_GRADE = re.compile(
    r"(?:(?:ulcerative[-_ ]colitis|mayo|mes|grade|score)[-_ ]*)*([0-3])(?:[.,]0+)?(?:\s*[-\u2013/_]\s*([0-3]))?"
)


def parse_grade(text: str) -> tuple[int, ...] | None:
    """The scores that `2`, `Mayo 2` or `0-1` covers, or None if the text is no grade."""
    match = _GRADE.fullmatch(text.strip().lower())
    if match is None:
        return None
    return tuple(range(int(match[1]), int(match[2] or match[1]) + 1)) or None


def finding_name(text: object) -> str:
    name = " ".join(re.split(r"[\s_-]+", str(text).strip().lower()))
    return _NAMES.get(name, name)


def check_findings(given: Mapping[str, object]) -> dict[str, str]:
    """In the order and the words of the prompt. A blank value supplies nothing."""
    if not isinstance(given, Mapping):
        raise InputError('findings is a mapping, such as {"bleeding": "yes"}.')
    found: dict[str, str] = {}
    for key, value in given.items():
        name, word = finding_name(key), "" if value is None else str(value).strip().lower().removesuffix(".0")
        if name != GRADE and name not in VALUES:
            raise InputError(f"`{key}` is no finding that can be supplied; they are {', '.join(VALUES)} and {GRADE}.")
        if word in BLANK:
            continue
        if name == GRADE:
            scores = parse_grade(word)
            if scores is None:
                raise InputError(f"`{value}` is not a grade such as 2 or 0-1.")
            word = "-".join(map(str, sorted({scores[0], scores[-1]})))
        else:
            word = (_LEVEL_WORDS if VALUES[name] is _LEVELS else _PATTERN_WORDS).get(word, word)
            if word not in VALUES[name]:
                raise InputError(f"{name} is one of {', '.join(VALUES[name])}, not `{value}`.")
        if found.setdefault(name, word) != word:
            raise InputError(f"{name} is supplied twice, as {found[name]} and as {word}.")
    return {name: found[name] for name in (*VALUES, GRADE) if name in found}


def prompt(label: str, findings: Mapping[str, str]) -> str:
    """Section 3.4's metadata prompt: the predicted grade, and only what was supplied."""
    return "; ".join([f"MES-{label}", *(f"{name}: {findings[name]}" for name in VALUES if name in findings)])


def reported(findings: Mapping[str, str]) -> str:
    """The sentence of a template caption that repeats them, with the space before it."""
    items = [f"{findings[name]} {name}".removeprefix("yes ") for name in VALUES if name in findings]
    return f" Reported findings: {', '.join(items)}." if items else ""


def without_reported(caption: str) -> str:
    """A template caption up to that sentence."""
    return _REPORTED.sub("", caption)
