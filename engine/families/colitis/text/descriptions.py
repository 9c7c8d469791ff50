"""Captions written from findings, in UCEIS terms (LUX section 4.1) and varied in wording (its LGSE).

The first wording of each statement is the commonest. So greedy decoding has a clear choice at every fork, and does not
change its words with rounding or from one video frame to the next.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from .prompt import parse_grade

POSITIONS = (
    *("upper left", "upper part", "upper right"),
    *("left part", "centre", "right part"),
    *("lower left", "lower part", "lower right"),
)
_COMMONEST = 0.88
_SEVERITY = ("no active", "mild", "moderate", "severe")
_OPENINGS = ("{} colitis.", "{} disease.", "{} inflammation.")
_PATTERN = (
    ("The vascular pattern is normal", "The vascular pattern is preserved", "The mucosa has a normal vascular pattern"),
    ("The vascular pattern is reduced", "The vascular pattern is partly obliterated", "Vascularity is reduced"),
    ("The vascular pattern is obliterated", "The vascular pattern is lost", "The mucosa has lost its vascular pattern"),
)
_ERYTHEMA = (("no erythema",), ("mild erythema", "slight erythema"), ("marked erythema", "intense erythema"))
_JOINS = ("{}, with {}.", "{}, and there is {}.", "{}. There is {}.")
_LESIONS = {
    "ulceration": (
        ("There are no erosions or ulcers.", "No erosions or ulcers are seen."),
        ("Erosions lie{}.", "Erosions are seen{}.", "The mucosa has erosions{}."),
        ("Ulcers lie{}.", "Ulcers are seen{}.", "The mucosa has ulcers{}."),
    ),
    "bleeding": (
        ("There is no bleeding.", "No bleeding is seen.", "Bleeding is absent."),
        ("There is mucosal bleeding{}.", "Mucosal bleeding is seen{}.", "Spots or streaks of blood are seen{}."),
        ("There is luminal bleeding{}.", "Luminal bleeding is seen{}.", "Free blood is seen{}."),
    ),
}


def grade_prefix(label: str) -> str:
    """Every caption is made to start with the head's grade, so the two cannot disagree."""
    return f"MES {label}:"


def describe(
    label: str, levels: Mapping[str, int], zones: Mapping[str, int], rng: np.random.Generator | None = None
) -> str:
    """Returns a caption that states the grade, each finding's level, and the zone of each lesion that has one.

    Without `rng`, it has the commonest wording.
    """

    def choose(wordings: Sequence[str]) -> str:
        if rng is None or len(wordings) == 1 or rng.random() < _COMMONEST:
            return wordings[0]
        return wordings[int(rng.integers(1, len(wordings)))]

    sentences = [grade_prefix(label), choose(_OPENINGS).format(_severity(label))]
    pattern = choose(_PATTERN[levels["vascular pattern"]]) if "vascular pattern" in levels else None
    erythema = choose(_ERYTHEMA[levels["erythema"]]) if "erythema" in levels else None
    if pattern and erythema:
        sentences.append(choose(_JOINS).format(pattern, erythema))
    elif pattern or erythema:
        sentences.append(f"{pattern}." if pattern else f"There is {erythema}.")
    for kind, by_level in _LESIONS.items():
        if kind in levels:
            wordings = [w for w in by_level[levels[kind]] if kind in zones or " lie{}" not in w]
            sentences.append(choose(wordings).format(f" in the {POSITIONS[zones[kind]]}" if kind in zones else ""))
    return " ".join(sentences)


def _severity(label: str) -> str:
    """A band that includes 0 holds healthy mucosa too, so it may not assert disease."""
    scores = parse_grade(label) or ()
    if len(scores) > 1 and scores[0] == 0:
        return f"at most {_SEVERITY[scores[-1]]}"
    return " or ".join(_SEVERITY[score] for score in scores)
