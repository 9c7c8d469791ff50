"""Caption metrics, each as a statistic of rows so that it can be bootstrapped.

The scorers are imported on use: reading a recipe imports this module, and must work without the `evaluate` extra.
"""

import re
from collections.abc import Sequence

import numpy as np

from .metrics import Statistic, mean_of


class _NoSynonyms:
    """Stands for WordNet, which NLTK would have to download. METEOR then matches words and stems."""

    def synsets(self, word: str) -> list[str]:
        return []


def words(text: str) -> str:
    """Returns the text in lower case, with no punctuation but that within a word, as in `0-1` or `2.5`."""
    return " ".join(re.findall(r"\w+(?:(?:[-/]|(?<=\d)[.,](?=\d))\w+)*", text.lower()))


def cider(captions: Sequence[str], references: Sequence[Sequence[str]]) -> np.ndarray:
    """Returns each caption's CIDEr-D, with word frequencies from the references."""
    from pycocoevalcap.cider.cider import Cider

    truth = {index: [words(text) for text in texts] for index, texts in enumerate(references)}
    return np.asarray(Cider().compute_score(truth, {i: [words(text)] for i, text in enumerate(captions)})[1])


def caption_statistics(captions: Sequence[str], references: Sequence[str]) -> dict[str, Statistic]:
    """Returns BLEU-4, ROUGE-L and CIDEr-D as pycocoevalcap has them, given one reference for each caption.

    `meteor_nltk` is the first METEOR, of 2005. The papers report version 1.5, which needs Java and scores about half.
    """
    from nltk.translate.meteor_score import single_meteor_score
    from pycocoevalcap.bleu.bleu_scorer import cook_refs, cook_test
    from pycocoevalcap.rouge.rouge import Rouge

    pairs = [(words(caption), words(reference)) for caption, reference in zip(captions, references, strict=True)]
    wordnet = _NoSynonyms()
    counted = [cook_test(caption, cook_refs([reference]), eff="closest") for caption, reference in pairs]
    lengths, matched, written = (
        np.array([[count["testlen"], count["reflen"]] for count in counted]),
        np.array([count["correct"] for count in counted]),
        np.array([count["guess"] for count in counted]),
    )

    def bleu(rows: np.ndarray) -> float:
        """The corpus's score from its captions' counts, since the scorer itself would count anew for each resample."""
        length, reference_length = lengths[rows].sum(0)
        precisions = matched[rows].sum(0) / written[rows].sum(0).clip(1)
        return float(precisions.prod() ** 0.25 * np.exp(min(1 - reference_length / max(length, 1), 0)))

    return {
        "bleu_4": bleu,
        "rouge_l": mean_of([Rouge().calc_score([caption], [reference]) for caption, reference in pairs]),
        "meteor_nltk": mean_of([single_meteor_score(r.split(), c.split(), wordnet=wordnet) for c, r in pairs]),
        "cider": mean_of(cider(captions, [[reference] for reference in references])),
    }
