"""Template captions, for data that has grades and no text, and the tokenizer."""

from collections.abc import Iterable, Sequence

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from ..calibration.dataset import parse_grade
from ..engine.lux import POSITIONS, grade_prefix
from ..models.config import DecoderConfig
from ..models.pretrained import fetch

_SEVERITY = ("inactive", "mild", "moderate", "severe")
_MIN_MERGE_COUNT = 5  # so that a word seen once or twice, such as a name, is no token of a bundle


def template_caption(label: str, zones: Sequence[int]) -> str:
    """Says only what a grade and its map support: the severity, and where the regions lie, heaviest first."""
    severity = " or ".join(_SEVERITY[score] for score in parse_grade(label) or ())
    opening = f"{grade_prefix(label)} {severity} disease."
    if not zones:
        return f"{opening} No region of the field stands out."
    spread = "in a single region" if len(zones) == 1 else "with weaker regions besides"
    return f"{opening} The main evidence lies in the {POSITIONS[zones[0]]} of the field, {spread}."


def all_templates(labels: Sequence[str]) -> list[str]:
    layouts = [[], *([zone] * count for zone in range(len(POSITIONS)) for count in (1, 2))]
    return [template_caption(label, zones) for label in labels for zones in layouts]


def make_tokenizer(config: DecoderConfig, texts: Iterable[str]) -> Tokenizer:
    """A pretrained decoder's own tokenizer, or byte-level BPE learnt from the texts, with T5's special ids."""
    if config.pretrained:
        return Tokenizer.from_file(str(fetch(config, "tokenizer.json")))
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=config.vocabulary,
        min_frequency=_MIN_MERGE_COUNT,
        special_tokens=["<pad>", "</s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    return tokenizer
