"""Temporal smoothing of grades by a running median, which drops a stray frame and keeps a step sharp."""

from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Sequence
from statistics import median_high, median_low

WINDOW_S = 1.0
STALE_S = 2.0  # frames this far apart say nothing of each other
_MAX_NEIGHBOURS = 60  # frames on either side, whatever their times


def _median(ranks: Sequence[int], current: int) -> int:
    return min(max(current, median_low(ranks)), median_high(ranks))  # a tie changes nothing


def smooth_recording(times: Sequence[float], ranks: Sequence[int]) -> list[int]:
    """Takes each frame's time and grade rank, and returns the smoothed ranks.

    The window is centred, so a change stays where it happened. Frames further apart than it have no vote on each other.
    """
    smoothed = []
    for index, time_s in enumerate(times):
        first = max(bisect_left(times, time_s - WINDOW_S / 2), index - _MAX_NEIGHBOURS)
        last = min(bisect_right(times, time_s + WINDOW_S / 2), index + _MAX_NEIGHBOURS + 1)
        smoothed.append(_median(ranks[min(first, index) : max(last, index + 1)], ranks[index]))
    return smoothed


class LiveSmoother:
    """Smooths over past frames only, so a change shows after half a window, or two frames."""

    def __init__(self) -> None:
        self._recent: deque[tuple[float, int]] = deque(maxlen=2 * _MAX_NEIGHBOURS)
        self._rank = 0

    def update(self, time_s: float, rank: int) -> int:
        """Takes the newest frame's time and grade rank, and returns the smoothed rank."""
        recent = self._recent
        recent.append((time_s, rank))
        while time_s - recent[0][0] > (WINDOW_S if len(recent) > 3 else STALE_S):
            recent.popleft()
        self._rank = _median([rank for _, rank in recent], self._rank)
        return self._rank
