"""The alignment loss's prior: which region, if any, each token of a caption should rest on."""

import re
from collections.abc import Sequence

import numpy as np

from ....engine.families.colitis.text.descriptions import POSITIONS
from ....engine.families.colitis.text.findings import mentions
from ....engine.families.colitis.text.observed import FINDING_OF_TERM
from ....engine.families.colitis.text.prompt import without_reported

_PLACE = re.compile(rf"(?<=in the )(?:{'|'.join(POSITIONS)})")
_QUALIFIER = re.compile(r"\b(?:mucosal|luminal|free) $", re.IGNORECASE)
_EVIDENCE = re.compile(r"(?<=main )evidence")  # in the caption of a model that was taught grades alone


def alignment_prior(
    text: str, offsets: Sequence[tuple[int, int]], mass: np.ndarray, lesions: Sequence[str]
) -> np.ndarray:
    """Returns (tokens, nodes + 1) shares, given each token's span in `text` and each node's mass.

    A lesion's name and position rest on the heaviest region of its kind, which is the one that a template places.
    Where regions have no kind, any finding that is asserted rests on them all, by their mass. Every other token has
    the last key, which is no region.
    """
    prior = np.zeros((len(offsets), len(mass) + 1), np.float32)
    prior[:, -1] = 1
    starts, ends = np.array(offsets).reshape(-1, 2).T
    for (start, end), shares in _placed_words(without_reported(text), mass, lesions):
        if shares.any():
            prior[(starts < end) & (ends > start)] = [*shares / shares.sum(), 0]
    return prior


def _placed_words(text: str, mass: np.ndarray, lesions: Sequence[str]) -> list[tuple[tuple[int, int], np.ndarray]]:
    """Returns the spans of the words that rest on regions, each with the nodes' weights."""
    nodes, words = np.arange(len(mass)), []
    if not lesions:
        words += [(match.span(), mass * (nodes == 0)) for rule in (_EVIDENCE, _PLACE) for match in rule.finditer(text)]
    for mention in mentions(text):
        kind = FINDING_OF_TERM.get(mention.term)
        if not mention.asserted or (lesions and kind not in lesions):
            continue
        shares = mass * (nodes == lesions.index(kind) * len(mass) // len(lesions)) if lesions else mass
        start, end = mention.span
        qualifier, place = _QUALIFIER.search(text, 0, start), _PLACE.search(text, end, mention.phrase_span[1])
        words.append(((qualifier.start() if qualifier else start, end), shares))
        if place:
            words.append((place.span(), shares))
    return words
