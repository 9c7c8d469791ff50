"""The n-grams that speculative decoding drafts from. Bundles are shared, so none may be one patient's alone."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from ...engine.decoding.speculative import CONTEXT, FORK
from ...models.network import Network
from ..families import TRAINING_FAMILIES

MIN_PATIENTS = 5
_SURE = 0.55  # of a context's uses. With less, what would be drafted past it is mostly wasted
_MAX_PHRASES = 20_000


def recurring_phrases(captions: Iterable[tuple[str | None, list[int]]], least: int = MIN_PATIENTS) -> list[list[int]]:
    """Takes each caption's patient and tokens. Returns the phrases that at least `least` patients share.

    A phrase is a context of 1 to CONTEXT tokens and its commonest next token. Captions that name no patient all count
    as one patient's.
    """
    patients: defaultdict[tuple[int, ...], set[str | None]] = defaultdict(set)
    counts: Counter[tuple[int, ...]] = Counter()
    for patient, tokens in captions:
        for end in range(2, len(tokens) + 1):
            for start in range(max(end - CONTEXT - 1, 0), end - 1):
                counts[tuple(tokens[start:end])] += 1
                patients[tuple(tokens[start:end])].add(patient)
    totals: Counter[tuple[int, ...]] = Counter()
    for phrase, count in counts.items():
        totals[phrase[:-1]] += count
    best: dict[tuple[int, ...], int] = {}
    for phrase, count in counts.most_common():
        if len(patients[phrase]) >= least:
            best.setdefault(phrase[:-1], phrase[-1] if count > _SURE * totals[phrase[:-1]] else FORK)
    # A context that says what its own tail says is not needed.
    return [[*context, token] for context, token in best.items() if best.get(context[1:]) != token][:_MAX_PHRASES]


def template_phrases(model: Network) -> list[list[int]]:
    """Returns the phrases of a model's template captions. They are no patient's words, so all are kept."""
    fields = model.manifest_fields()
    texts = TRAINING_FAMILIES[model.config.family].templates(model.config)
    encoded = model.tokenizer.encode_batch(texts, add_special_tokens=False)
    return recurring_phrases(((None, [*text.ids, fields["decoding"].end]) for text in encoded), least=1)
