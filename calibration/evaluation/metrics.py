"""Grade and mask metrics, and bootstrap intervals."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

RESAMPLES = 1000
Statistic = Callable[[np.ndarray], float]  # of the rows at these indices


@dataclass(frozen=True)
class Estimate:
    """A value with its 95% interval. Any of the three is None where the data cannot define it."""

    value: float | None
    low: float | None
    high: float | None
    frames: int


def bootstrap(statistic: Statistic, groups: Sequence[str]) -> Estimate:
    """Returns a statistic with its percentile interval, given each row's group.

    Whole groups are resampled, since one patient's frames are not independent.
    """
    inverse = np.unique(groups, return_inverse=True)[1]
    rows, rng, count = np.arange(len(groups)), np.random.default_rng(0), inverse.max() + 1
    with warnings.catch_warnings(action="ignore"):  # a resample may lack a class
        draws = [
            statistic(np.repeat(rows, np.bincount(rng.integers(count, size=count), minlength=count)[inverse]))
            for _ in range(RESAMPLES if count > 1 else 0)
        ]
        numbers = [statistic(rows), *np.nanpercentile(draws or [np.nan], [2.5, 97.5])]
    value, low, high = (round(float(number), 4) if np.isfinite(number) else None for number in numbers)
    return Estimate(value, low, high, len(groups))


def mean_of(values: Sequence[float] | np.ndarray) -> Statistic:
    """Returns the statistic that averages `values` over the chosen rows."""
    array = np.asarray(values, float)
    return lambda rows: float(array[rows].mean())


def kappa(truth: np.ndarray, predicted: np.ndarray) -> float:
    """Returns the quadratic weighted kappa of two arrays of label indices, or NaN where only one label occurs."""
    if not len(truth):
        return np.nan
    by_chance = truth.var() + predicted.var() + (truth.mean() - predicted.mean()) ** 2
    return float(1 - np.square(truth - predicted).mean() / by_chance) if by_chance else np.nan


def overlap(truth: np.ndarray, predicted: np.ndarray) -> tuple[float, float]:
    """Returns the Dice and IoU of two boolean masks, of which the first is not empty."""
    both, either = np.count_nonzero(truth & predicted), np.count_nonzero(truth | predicted)
    return 2 * both / (both + either), both / either
