"""Confidence intervals over seeds, and the verdicts that follow from them."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats

Values = Sequence[float | None]


class Interval(NamedTuple):
    mean: float
    low: float
    high: float


def interval(values: Values) -> Interval | None:
    """Student's 95% interval of the mean. None if a seed has no value: none is left out."""
    if None in values:
        return None
    x = np.array(values, float)
    margin = stats.t.ppf(0.975, len(x) - 1) * x.std(ddof=1) / np.sqrt(len(x))
    return Interval(*map(float, (x.mean(), x.mean() - margin, x.mean() + margin)))


def paired(first: Values, second: Values, *, relative: bool) -> Interval | None:
    """Of `first − second`, seed by seed; if `relative`, as a share of the second's mean."""
    if None in (*first, *second):
        return None
    a, b = np.array(first, float), np.array(second, float)
    scale = abs(b.mean()) if relative else 1.0
    return interval(((a - b) / scale).tolist()) if scale else None


def verdict(found: Interval | None, at_least: float | None, at_most: float | None) -> str:
    """Supported if all of the interval lies within the bounds, and refuted if none of it does."""
    low, high = -np.inf if at_least is None else at_least, np.inf if at_most is None else at_most
    if found is None:
        return "inconclusive"
    if low <= found.low and found.high <= high:
        return "supported"
    return "refuted" if found.high < low or found.low > high else "inconclusive"


def overall(verdicts: Iterable[str]) -> str:
    """A study claims that all of its claims hold."""
    counted = set(verdicts) - {"left out"}
    if "refuted" in counted:
        return "refuted"
    return "supported" if counted == {"supported"} else "inconclusive"
