"""Adaptive intervals, after Gibbs and Candès (2021): `log factor += rate (miss - (1 - level))`."""

import numpy as np

RATE = 0.02
# Where no outcome can miss, as on a bound, the factor would otherwise shrink without end.
LEAST_FACTOR = 0.01


def tracked(logs: np.ndarray, needed: np.ndarray, row: np.ndarray, level: float) -> np.ndarray:
    """The log factors `[K]` after outcomes that needed the factors `[N, K]`, in time order.

    Entries with the same `row` are one sequence, which makes one step by its share of misses.
    """
    needed, logs = np.log(np.maximum(needed, LEAST_FACTOR / 2), dtype=float), np.array(logs)
    drift, least = RATE * (1 - level), np.log(LEAST_FACTOR)
    starts = np.flatnonzero(np.diff(row)) + 1
    sequences = len(starts) + 1 < len(row)
    for each in np.split(needed, starts) if sequences else needed:
        missed = np.mean(each > logs, 0) if sequences else each > logs
        logs = np.maximum(logs + RATE * missed - drift, least)
    return logs
