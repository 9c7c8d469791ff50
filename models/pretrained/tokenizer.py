"""A pretrained decoder's tokenizer."""

from tokenizers import Tokenizer

from ...engine.errors import ModelError
from .source import Source

_OLDER_FILES = ("vocab.json", "spiece.model", "tokenizer.model")
_THEIR_COMPANIONS = (
    "merges.txt",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "config.json",
)


def load_tokenizer(source: Source) -> Tokenizer:
    """Reads tokenizer.json. Transformers converts the older files, which are all that OPT and T5 v1.1 have."""
    if path := source.find("tokenizer.json"):
        return Tokenizer.from_file(str(path))
    if not (path := source.find(*_OLDER_FILES)):
        source.weight_files()  # raises if it is the whole model that cannot be reached
        raise ModelError(f"{source} has no tokenizer: no tokenizer.json, {', '.join(_OLDER_FILES)}.")
    for name in _THEIR_COMPANIONS:  # a hub's files arrive one by one
        source.find(name)
    from transformers import AutoTokenizer

    return Tokenizer.from_str(AutoTokenizer.from_pretrained(path.parent).backend_tokenizer.to_str())


def line_break(tokenizer: Tokenizer, source: Source) -> int:
    """Returns the token that ends a line, or else the one that ends a text."""
    tokens = tokenizer.encode("\n", add_special_tokens=False).ids
    if len(tokens) == 1 and tokenizer.decode(tokens) == "\n":
        return tokens[0]
    whole = source.settings()
    return int(whole.get("text_config", whole).get("eos_token_id", 2))
