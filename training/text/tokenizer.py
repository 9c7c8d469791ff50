"""A decoder's tokenizer, and the check that it can write the training captions."""

import json
from collections.abc import Sequence
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from ...engine.errors import InputError
from ...models.config import DecoderConfig, LanguageConfig
from ...models.pretrained import Source, load_tokenizer

_MIN_MERGE_COUNT = 5  # so that a word seen once or twice, such as a name, is no token of a bundle


def make_tokenizer(config: DecoderConfig | LanguageConfig, texts: Sequence[str]) -> Tokenizer:
    """Returns a pretrained decoder's tokenizer, fitted to `texts`, or byte-level BPE learnt from them."""
    if config.pretrained:
        tokenizer = load_tokenizer(Source.of(config))
        stop = getattr(config, "stop_token", None)
        if stop is not None and tokenizer.decode([stop]).strip():
            raise InputError(
                f"stop_token {stop} is `{tokenizer.decode([stop])}` here; give a line break's or the end's."
            )
        return _with_characters(tokenizer, texts)
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=config.vocabulary,
        min_frequency=_MIN_MERGE_COUNT,
        special_tokens=["<pad>", "</s>"],  # at T5's ids
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    return tokenizer


def _with_characters(tokenizer: Tokenizer, texts: Sequence[str]) -> Tokenizer:
    """Returns T5's tokenizer with a token for each character of the texts that it lacks, such as `<` and `≥`.

    They take the places of its sentinel tokens, which a caption never needs and the decoder can already write. Its
    normaliser is dropped if it would alter a text, as it turns `10³` into `103`.
    """
    fields = json.loads(tokenizer.to_str())
    if fields["model"]["type"] != "Unigram":  # a byte-level one can spell anything
        return tokenizer
    normalizer = tokenizer.normalizer
    if normalizer and any(normalizer.normalize_str(text).split() != text.split() for text in texts):
        fields["normalizer"] = None
    vocabulary = fields["model"]["vocab"]
    known = {piece for piece, _ in vocabulary}
    missing = sorted({character for text in texts for character in "".join(text.split())} - known)
    sentinels = [token["id"] for token in fields["added_tokens"] if token["content"].startswith("<extra_id_")]
    taken = dict(zip(sorted(sentinels, reverse=True), missing, strict=False))  # `check_captions` refuses any excess
    rarest = min(score for _, score in vocabulary)
    for token, character in taken.items():
        vocabulary[token] = [character, rarest]
    fields["added_tokens"] = [token for token in fields["added_tokens"] if token["id"] not in taken]
    return Tokenizer.from_str(json.dumps(fields))


def check_captions(tokenizer: Tokenizer, captions: Sequence[tuple[Path | str, str, int]], max_tokens: int) -> None:
    """Raises `InputError` unless the model can write every caption whole.

    Each entry is a frame's file, its caption, and the tokens that the decoder takes for it, with the end token.
    """
    for file, text, _ in captions:
        written = tokenizer.decode(tokenizer.encode(text, add_special_tokens=False).ids)
        if written.split() != text.split():
            lost = "".join(sorted(set("".join(text.split())) - set(written)))
            what = f"`{lost}`" if lost else "all"
            raise InputError(
                f"The tokenizer cannot write {what} of the caption of {file}; reword it, or train afresh with "
                'model.decoder.pretrained = "", whose tokenizer can write any text.'
            )
    if long := [(tokens, str(file)) for file, _, tokens in captions if tokens > max_tokens]:
        tokens, longest = max(long)
        raise InputError(
            f"{len(long)} of {len(captions)} captions are over the limit of {max_tokens} tokens, and that of {longest} "
            f"takes {tokens}; set model.decoder.max_tokens (and a refiner's) to {tokens} or more."
        )
