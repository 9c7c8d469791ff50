"""The four findings that a colitis caption grades, after the UCEIS descriptors: reading them, and checking them."""

import re
from collections.abc import Mapping

from .findings import Mention, mentions
from .prompt import parse_grade

# Each finding's levels, from normal to worst.
LEVELS = {
    "vascular pattern": ("normal", "reduced", "obliterated"),
    "erythema": ("none", "mild", "marked"),
    "bleeding": ("none", "mucosal", "luminal"),
    "ulceration": ("none", "erosions", "ulcers"),
}
LESIONS = ("bleeding", "ulceration")  # the findings that have a place, and so regions
FINDING_OF_TERM = {name: name for name in LEVELS} | {"erosion": "ulceration", "ulcer": "ulceration"}

# The words that give an abnormal finding its level. The milder level is tried first: "patchy obliteration" is reduced.
_DEGREES = {
    term: [re.compile(rf"\b(?:{words})\b", re.IGNORECASE) for words in levels]
    for term, levels in {
        "vascular pattern": (
            r"reduc\w+|decreas\w+|diminish\w+|attenuat\w+|patchy|part(?:ly|ial|ially)",
            r"oblit\w+|absen\w+|lost|loss|no|not",
        ),
        "erythema": (r"mild\w*|slight\w*|faint\w*", r"marked\w*|severe\w*|intense\w*|pronounced"),
        "bleeding": (r"mucosal|spots?|streaks?", r"luminal|lumen|free"),
    }.items()
}
_GRADE = re.compile(r"\b(?:MES|Mayo(?: endoscopic)?(?: (?:sub)?score)?)[ -]*([0-3](?:-[0-3])?)\b", re.IGNORECASE)
# The least Mayo score that a lesion implies, and how a sentence names it.
_IMPLIED = {
    "erosions": (2, "erosions"),
    "ulcers": (3, "ulcers"),
    "mucosal": (2, "mucosal bleeding"),
    "luminal": (3, "luminal bleeding"),
}
# The same for the findings that a caller supplies.
_SUPPLIED_IMPLIES = {
    "vascular pattern": {"reduced": 1, "obliterated": 2},
    "erythema": {"yes": 1, "mild": 1, "moderate": 1, "severe": 2},
    "friability": {"yes": 1, "mild": 1, "moderate": 2, "severe": 2},
    **{name: {"yes": 2, "mild": 2, "moderate": 2, "severe": 3} for name in LESIONS},
}


def observed(text: str) -> dict[str, str | None]:
    """Returns the level that a text states for each finding: None if it is not named, or is named with no level."""
    levels: dict[str, list[int | None]] = {name: [] for name in LEVELS}
    for mention in mentions(text):
        if mention.term in FINDING_OF_TERM:
            levels[FINDING_OF_TERM[mention.term]].append(_level(mention))
    stated: dict[str, str | None] = {}
    for name, found in levels.items():
        worst = max((level for level in found if level is not None), default=None)
        ungraded = worst is None or (worst == 0 and None in found)
        stated[name] = None if ungraded else LEVELS[name][worst or 0]
    return stated


def _level(mention: Mention) -> int | None:
    if not mention.asserted:
        return 0
    if mention.term in ("erosion", "ulcer"):
        return 1 if mention.term == "erosion" else 2
    return next((level for level, words in enumerate(_DEGREES[mention.term], 1) if words.search(mention.phrase)), None)


def conflicts(label: str, caption: str, stated: Mapping[str, str | None]) -> list[str]:
    """Returns a sentence for each way in which a caption, or the findings that it states, disagrees with the grade."""
    scores, found = parse_grade(label) or (), []
    if not scores:
        return []
    for named in dict.fromkeys(_GRADE.findall(caption)):
        if not set(parse_grade(named) or ()) & set(scores):
            found.append(f"The grade is MES {label}, but the caption also names MES {named}.")
    for name in LESIONS:
        score, words = _IMPLIED.get(stated.get(name) or "", (0, ""))
        if score > max(scores):
            found.append(f"The grade is MES {label}, but the caption states {words}, a sign of MES {score}.")
    if all(stated.get(name) == "none" for name in LESIONS):
        mild = all(stated.get(name) in LEVELS[name][:2] for name in ("vascular pattern", "erythema"))
        if min(scores) == 3 or (min(scores) == 2 and mild):
            found.append(f"The grade is MES {label}, but the caption states no sign of it.")
    return found


def supplied_conflicts(label: str, supplied: Mapping[str, str], stated: Mapping[str, str | None]) -> list[str]:
    """Returns a sentence for each finding of the caller's that disagrees with the grade, or with the caption's own."""
    scores, found = parse_grade(label) or (), []
    for name, value in supplied.items():
        score = _SUPPLIED_IMPLIES.get(name, {}).get(value, 0)
        if scores and score > max(scores):
            found.append(f"The grade is MES {label}, but {name} was supplied as {value}, a sign of MES {score}.")
        elif (level := stated.get(name)) and (level == LEVELS[name][0]) != (value in ("no", "normal")):
            found.append(f"The caption gives {name} as {level}, but it was supplied as {value}.")
    if scores and min(scores) == 3 and all(supplied.get(name) == "no" for name in LESIONS):
        found.append(f"The grade is MES {label}, but bleeding and ulceration were both supplied as no.")
    return found
