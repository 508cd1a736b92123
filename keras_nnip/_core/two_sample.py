"""Two-sample tests on the shares of rows that lie below fixed thresholds.

They are rank tests, so they hold for any distribution, and with ties. Arrays are `[..., T]`, with
the thresholds ascending on the last axis. `usual` has the shares of `m` independent reference rows,
and `found` those of `n` new ones.
"""

import numpy as np
from scipy import special

# The continuity correction: each count is moved towards its expected value by this many rows.
_CONTINUITY = 0.25
Size = np.ndarray | float


def _pooled(usual: np.ndarray, found: np.ndarray, m: Size, n: Size) -> np.ndarray:
    return np.clip((m * usual + n * found) / (m + n), 0, 1)


def share_scores(usual: np.ndarray, found: np.ndarray, m: Size, n: Size) -> np.ndarray:
    """The signed root of the likelihood ratio of two shares: near `N(0, 1)` for rare ones too."""
    pooled = _pooled(usual, found, m, n)
    excess = n * (found - pooled)
    excess = np.sign(excess) * np.maximum(np.abs(excess) - _CONTINUITY, 0)
    deviance = np.zeros(np.shape(excess))
    for size, change in ((n, excess), (m, -excess)):
        share = np.clip(pooled + change / size, 0, 1)
        deviance += size * (
            special.rel_entr(share, pooled) + special.rel_entr(1 - share, 1 - pooled)
        )
    return np.sign(excess) * np.sqrt(2 * np.maximum(deviance, 0))


def critical_score(p_value: float) -> float:
    """The normal score at which a two-sided test has this p-value."""
    return -special.ndtri(p_value / 2)


def excess_p_value(usual: np.ndarray, found: np.ndarray, m: float, n: float) -> np.ndarray:
    """The p-value of "the share found is no more than the usual one"."""
    return special.ndtr(-share_scores(usual, found, m, n))


def largest_gap(
    usual: np.ndarray, found: np.ndarray, m: float, n: float
) -> tuple[np.ndarray, np.ndarray]:
    """The two-sided p-value of the largest score `b`, and `b`.

    Hunter's bound on a chain of normal scores is `p ≤ 2Φ(−b) + 4 Σ T(b, √((1 − ρ) / (1 + ρ)))`,
    with Owen's `T`, and `ρ` the correlation of neighbours. Tied thresholds add nothing to it.
    """
    largest = np.abs(share_scores(usual, found, m, n)).max(-1)
    pooled = _pooled(usual, found, m, n)
    low, high = pooled[..., :-1], pooled[..., 1:]
    inside = (low > 1e-9) & (high < 1 - 1e-9)
    rho = np.sqrt(np.divide(low * (1 - high), high * (1 - low), np.ones_like(low), where=inside))
    steps = special.owens_t(largest[..., None], np.sqrt(np.maximum(1 - rho, 0) / (1 + rho)))
    return np.minimum(2 * special.ndtr(-largest) + 4 * steps.sum(-1), 1), largest


def rank_score(usual: np.ndarray, found: np.ndarray, m: float, n: float) -> np.ndarray:
    """Wilcoxon's score with mid-ranks, above 0 where the rows found are the larger."""
    pooled = _pooled(usual, found, m, n)
    cells = np.diff(pooled, prepend=0, append=1)
    ranks = np.cumsum(cells, -1) - cells / 2 - 0.5
    shift = np.sum(np.diff(found - usual, prepend=0, append=0) * ranks, -1)
    variance = np.sum(cells * ranks**2, -1) * (1 / m + 1 / n)
    # With nearly all rows in one cell the score is far from normal, and `largest_gap` suffices.
    spread = (1 - cells.max(-1)) * min(m, n) >= 10
    return np.divide(shift, np.sqrt(np.abs(variance)), np.zeros_like(shift), where=spread)


def mix_test(usual: np.ndarray, found: np.ndarray, m: float, n: float) -> tuple[float, float]:
    """Pearson's test that many categories have kept their shares: its p-value, and a distance.

    Most categories may have few rows, so the χ² has the statistic's own mean and variance. The
    distance is `Σ (usual - found)² / pooled`, less what chance gives.
    """
    # A vocabulary has only the reference's rare categories, and a larger batch would detect that.
    n = min(n, m)
    totals, part = m * usual + n * found, n / (m + n)
    used = totals > 1e-6
    if used.sum() < 2:
        return 1.0, 0.0
    totals, spread = totals[used], part * (1 - part)
    statistic, mean = np.sum((n * found[used] - part * totals) ** 2 / totals) / spread, len(totals)
    scale = (2 * mean + max(1 / spread - 6, 0) * np.sum(1 / totals)) / (2 * mean)
    p_value = float(special.chdtrc(mean / scale, statistic / scale))
    return p_value, (statistic - mean) * (1 / m + 1 / n)


def simes(p_values: np.ndarray, weights: np.ndarray | None = None) -> float:
    """The p-value of "none differs": `min p₍ₖ₎ / (w₍₁₎ + … + w₍ₖ₎)`, with weights that sum to 1."""
    weights = np.ones(len(p_values)) if weights is None else weights
    order = np.argsort(p_values)
    return float(np.min(p_values[order] * weights.sum() / np.cumsum(weights[order]), initial=1))
