"""A column's shares of the rows in training and in a batch, in a few bars that can be drawn."""

from itertools import pairwise

import numpy as np

from keras_nnip._monitoring.evidence import Bar

_BARS = 8


def of_categories(names: list[str], usual: np.ndarray, found: np.ndarray) -> list[Bar]:
    """A bar for each of the categories whose shares moved most, and one for all the others."""
    shown = [i for i in np.argsort(-np.abs(found - usual)) if usual[i] + found[i] > 0][: _BARS - 1]
    bars = [Bar(names[i], float(usual[i]), float(found[i])) for i in shown]
    rest = [max(1 - float(shares[shown].sum()), 0) for shares in (usual, found)]
    return bars + [Bar("all others", *rest)] * (max(rest) > 1e-6)


def _range(low: float, high: float) -> str:
    for digits in range(3, 9):
        ends = [np.format_float_positional(end, digits, True, False, "-") for end in (low, high)]
        if ends[0] != ends[1] or low == high:
            break
    if np.isinf(low) or np.isinf(high):
        return f"below {ends[1]}" if np.isinf(low) else f"above {ends[0]}"
    return ends[0] if low == high else f"{ends[0]} to {ends[1]}"


def of_numbers(
    quantiles: np.ndarray, usual: np.ndarray, found: np.ndarray, missing: float, as_given: bool
) -> list[Bar]:
    """Bars for ranges of a column, from the shares below a `Sketch`'s thresholds.

    Unless the values are the user's own (`as_given`), the bars are labelled with percentiles.
    """
    values, first, counts = np.unique(quantiles, return_index=True, return_counts=True)
    # A cut lies just under a value, at an even place, or just over it, at an odd one.
    spread = np.linspace(0, len(values) - 1, _BARS - 1).round().astype(int)[1:]
    discrete = len(values) <= min(_BARS, len(quantiles) / 2)
    tied = np.flatnonzero((counts >= len(quantiles) / _BARS) | discrete)
    cuts = np.unique(np.r_[0, 2 * first[spread] + 1, 2 * first[tied], 2 * first[tied] + 1])
    ends = np.r_[-np.inf, quantiles[cuts // 2], np.inf]
    before = np.r_[0, usual[cuts], 1]
    now = np.r_[0, np.minimum(found[cuts], 1 - missing), 1 - missing]
    if as_given:
        labels = [_range(*pair) for pair in pairwise(ends)]
    else:
        labels = [f"percentiles {100 * a:.0f} to {100 * b:.0f}" for a, b in pairwise(before)]
    bars = zip(labels, np.diff(before).clip(0).tolist(), np.diff(now).tolist(), strict=True)
    return [Bar(*bar) for bar in [*bars, ("missing", 0.0, missing)] if max(bar[1:]) > 1e-6]
