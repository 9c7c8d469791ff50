"""How long results take."""

from bisect import bisect_left
from collections import Counter
from itertools import accumulate


class Latencies:
    """A histogram of latencies by the millisecond, so that its memory does not grow with a run's length."""

    def __init__(self) -> None:
        self._counts: Counter[int] = Counter()

    def add(self, milliseconds: float) -> None:
        self._counts[round(milliseconds)] += 1

    def percentile(self, percent: int) -> int:
        """Returns the nearest-rank percentile, in milliseconds."""
        values = sorted(self._counts)
        cumulative = list(accumulate(self._counts[value] for value in values))
        return values[bisect_left(cumulative, percent * cumulative[-1] / 100)]

    def __str__(self) -> str:
        return "latency " + ", ".join(f"p{percent} {self.percentile(percent)} ms" for percent in (50, 95, 99))
