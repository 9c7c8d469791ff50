"""Guesses at the next tokens, which one step checks together. A wrong guess costs time and changes nothing."""

from collections.abc import Iterable, Sequence
from itertools import takewhile

CONTEXT = 4  # tokens that a guess may depend on
FORK = -1  # in a token's place: no guess is good enough here
FIRST_LENGTH, MAX_LENGTH = 11, 15
_PROOF = 2  # tokens that the table must get right, unasked, before it drafts again after a miss

Table = dict[tuple[int, ...], int]


def table_of(phrases: Iterable[Sequence[int]]) -> Table:
    """Each phrase is a context and the token that follows it."""
    return {tuple(phrase[:-1]): phrase[-1] for phrase in phrases}


def table_from(text: Sequence[int]) -> Table:
    """For rewriting a text, most of which will be copied. Where a context recurs, its first place counts."""
    ends = range(len(text), 1, -1)
    return table_of(text[max(end - 1 - size, 0) : end] for end in ends for size in range(1, CONTEXT + 1))


class Drafter:
    """One caption's drafts. They follow the `expected` captions for as long as the decoder does, and then the table.

    The table's lengthen while they are right, and stop when they are wrong.
    """

    def __init__(self, table: Table, expected: Sequence[list[int]] = ()) -> None:
        self.table, self.expected, self.length, self._proof = table, expected, FIRST_LENGTH, 0
        self.drafted = self.accepted = 0

    def draft(self, tokens: list[int], limit: int) -> list[int]:
        if rests := [caption[len(tokens) :] for caption in self.expected if caption[: len(tokens)] == tokens]:
            agreed = takewhile(lambda choices: len(set(choices)) == 1, zip(*rests, strict=False))
            return [choices[0] for choices in agreed][:limit]
        text = list(tokens[-CONTEXT:])
        known = len(text)
        while len(text) - known < min(self.length, limit) and (token := self._next(text)) != FORK:
            text.append(token)
        return text[known:]

    def learn(self, tokens: Sequence[int], drafted: int, accepted: int) -> None:
        """After a step that ended with `tokens`."""
        self.drafted, self.accepted = self.drafted + drafted, self.accepted + accepted
        if drafted:
            grown = min(2 * self.length + 1, MAX_LENGTH) if accepted == drafted else self.length
            # One miss at a caption's fork is expected. A table that has yet to be right is not worth a second.
            self.length, self._proof = grown if 3 * self.accepted >= self.drafted else 0, 0
        elif not self.length:
            self._proof = self._proof + 1 if self._next(tokens[:-1]) == tokens[-1] else 0
            self.length = 3 * (self._proof >= _PROOF)

    def _next(self, text: Sequence[int]) -> int:
        context = tuple(text[-CONTEXT:])
        return next((self.table[context[n:]] for n in range(len(context)) if context[n:] in self.table), FORK)
