"""LUX's rule-based formatter (its section 3.4), as far as it cannot change what a caption says.

No rule touches a grade, a number, a negation, a tense or a name.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from ....result import Token
from .findings import FINDINGS, SYNONYMS

_DEGREES = "mild|moderate|marked|severe|normal|reduced|obliterated"
_RULES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"\s+", " "),
        (r"^ | $| (?=[,.;:]+(?: |$))", ""),
        (r"([,;])\1+", r"\1"),
        # After `a`, another first letter would need another article, and that `a` may be a name.
        *((rf"(?<!\b[aA] )(?<!\b[aA]n )\b{variant}\b", term) for variant, term in SYNONYMS.items()),
        (rf"\b(the|and|with|of|{_DEGREES})(?: \1\b)+", r"\1"),  # a stutter, in words that are never doubled on purpose
    ]
]
_FULL_STOP = re.compile(r"(?<=[\w)%])[,;:]?$")
_SENTENCE = re.compile(r"\S.*?(?:[.!?](?= |$)|$)")
_FINDING = "|".join(pattern.pattern for pattern in FINDINGS.values())
# A word that may take a capital: it is no unit, symbol or name, as a word after `approx.` might be.
_OPENER = re.compile(rf"(?:no|there|the|{_DEGREES}|{_FINDING})[,.;:]?")
# A sentence of findings alone, which refers to no other and says nothing of where or when.
_PLAIN_WORDS = "the vascular|there|is|are|no|an?|and|or|with|without|absent|present|pattern"
_SELF_CONTAINED = re.compile(rf"(?:(?:{_PLAIN_WORDS}|{_DEGREES}|{_FINDING}),?[ .])+", re.IGNORECASE)


@dataclass(frozen=True)
class _Text:
    """Text in which each character remembers its region."""

    text: str
    regions: list[int | None]

    def replace(self, pattern: re.Pattern[str], replacement: str) -> "_Text":
        text, regions = self.text, list(self.regions)
        for match in reversed(list(pattern.finditer(text))):
            new, (start, end) = match.expand(replacement), match.span()
            text = text[:start] + new + text[end:]
            regions[start:end] = [self.regions[min(start, len(self.regions) - 1)]] * len(new)
        return _Text(text, regions)


def format_caption(pieces: Sequence[Token], ended: bool) -> list[Token]:
    """The decoder's pieces as the words of a report.

    `ended` says that the decoder wrote its end token. A caption that the token limit cut short gets no full stop.
    """
    text = _Text("".join(p.text for p in pieces), [p.region for p in pieces for _ in p.text])
    for pattern, replacement in _RULES:
        text = text.replace(pattern, replacement)
    if ended:
        text = text.replace(_FULL_STOP, ".")
    words: list[Token] = []
    for sentence in _in_report_order(list(_SENTENCE.finditer(text.text))):
        for word in re.finditer(r"\S+", sentence[0]):
            opens = word.start() == 0 and _OPENER.fullmatch(word[0])
            spelling = word[0].capitalize() if opens else word[0]
            words.append(Token(f" {spelling}" if words else spelling, text.regions[sentence.start() + word.start()]))
    return words


def _in_report_order(sentences: list[re.Match[str]]) -> list[re.Match[str]]:
    """Sorts the sentences by their findings, if all are self-contained. The first carries the grade and stays first."""
    ranks = []
    for sentence in sentences[1:]:
        named = [rank for rank, pattern in enumerate(FINDINGS.values()) if pattern.search(sentence[0])]
        if not (named and _SELF_CONTAINED.fullmatch(sentence[0])):
            return sentences
        ranks.append(named[0])
    order = sorted(range(len(ranks)), key=ranks.__getitem__)
    return [*sentences[:1], *(sentences[1 + index] for index in order)]
