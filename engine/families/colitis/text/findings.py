"""The controlled vocabulary of colitis findings, in the order of a report (LUX section 3.4)."""

import re
from collections.abc import Iterator
from typing import NamedTuple

# Mucosal appearance, vascular pattern, lesions, then bleeding and ulceration.
FINDINGS = {
    name: re.compile(rf"\b(?:{pattern})\b", re.IGNORECASE)
    for name, pattern in {
        "erythema": r"erythema\w*|redness|hypera?emi\w+",
        "oedema": r"o?edema\w*",
        "granularity": r"granular\w*",
        "friability": r"friab\w+|fragil\w+",
        "vascular pattern": r"vascular\w*|vessels?",
        "erosion": r"erosi\w+|eroded",
        "polyp": r"(?:pseudo-?)?polyps?",
        "exudate": r"exudat\w+|fibrin\w*|mucopus",
        "bleeding": r"bleed\w*|blood(?! vessel)|ha?emorrhag\w+",
        "ulcer": r"ulcers?|ulcerat(?:ions?|ed)",
    }.items()
}

# Variants with one meaning and one part of speech, and the term that a report uses.
SYNONYMS = {
    r"redness": "erythema",
    r"ha?emorrhage": "bleeding",
    r"fragile(?= mucosa)": "friable",
    r"(?<=mucosal )fragility": "friability",
    r"vessel pattern": "vascular pattern",
    r"sigma(?= colon)": "sigmoid",
}

_CLAUSE_END = re.compile(r"[.;:]|\b(?:but|however|although|with)\b|, and (?=there\b|the\b)|$", re.IGNORECASE)
_PHRASE_END = re.compile(",| and ")
_NEGATED_BEFORE = re.compile(r"\b(?:no|not|without|neither|nor|absen(?:t|ce)|free of|negative for)\b", re.I)
_NEGATED_AFTER = re.compile(r"\s*(?:(?:is|are|was|were)\s+)?(?:absent|not (?:seen|present|observed))\b", re.I)
_VESSELS_NORMAL = re.compile(r"\b(?:normal|intact|preserved)\b", re.IGNORECASE)
_VESSELS_LOST = re.compile(r"\b(?:loss|lost|no|not|absen\w+|decreas\w+|reduc\w+|oblit\w+|attenuat\w+)\b", re.I)


class Mention(NamedTuple):
    """One place where a text names a term of FINDINGS."""

    term: str
    asserted: bool  # it is not denied. The vascular pattern is asserted when it is abnormal
    span: tuple[int, int]  # in the text
    phrase: str  # the term with the words that qualify it
    phrase_span: tuple[int, int]


def mentions(text: str) -> Iterator[Mention]:
    start = 0
    for clause_end in _CLAUSE_END.finditer(text):
        end = clause_end.start()
        for term, pattern in FINDINGS.items():
            for match in pattern.finditer(text, start, end):
                before, after = text[start : match.start()], text[match.end() : end]
                left = match.start() - len(_PHRASE_END.split(before)[-1])
                right = match.end() + len(_PHRASE_END.split(after)[0])
                phrase = text[left:right]
                if term == "vascular pattern":
                    lost = _VESSELS_LOST.search(phrase) and not re.search(r"\bno loss", phrase, re.I)
                    asserted = bool(lost) or not (_VESSELS_NORMAL.search(phrase) or _NEGATED_BEFORE.search(phrase))
                else:
                    asserted = not (_NEGATED_BEFORE.search(before) or _NEGATED_AFTER.match(after))
                yield Mention(term, asserted, match.span(), phrase, (left, right))
        start = clause_end.end()


def findings(text: str) -> set[str]:
    """The terms that a text asserts."""
    return {mention.term for mention in mentions(text) if mention.asserted}
