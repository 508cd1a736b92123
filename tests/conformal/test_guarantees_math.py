"""The mathematics of the guarantees, against order statistics, SciPy and simulation."""

from fractions import Fraction
from math import ceil

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from scipy import special, stats

from keras_nnip._conformal import histogram
from keras_nnip._conformal.groups import group_keys
from keras_nnip._conformal.histogram import Histogram
from keras_nnip._conformal.learn_then_test import thresholds
from keras_nnip._conformal.thresholds import Thresholds, count_below, rows_needed
from keras_nnip._likelihoods.classifier import odds_against
from keras_nnip._predictive.correlation import loadings_of


def acceptance(tally):
    return thresholds(tally, np.ones(1), 64)


def tally_of(cells, scores, weights=1.0):
    tally = Histogram()
    tally.add(cells, scores, weights)
    return tally


def order_statistic(scores, level):
    rank = ceil(Fraction(str(level)) * (len(scores) + 1))
    return np.sort(scores)[rank - 1] if rank <= len(scores) else np.inf


@pytest.mark.parametrize("ties", [False, True])
def test_coverage_over_200_splits_is_within_the_theorems_bounds(ties):
    rng, n = np.random.default_rng(0), 199
    law = stats.poisson(3) if ties else stats.t(2)
    table = Thresholds.of(tally_of(np.arange(200)[:, None], law.rvs((200, n), rng)), 200 * n)
    for level in (0.5, 0.9, 0.99):
        coverage = law.cdf(table.at(np.arange(200), level))
        error = 3 * np.sqrt(level * (1 - level) / n / 200)
        assert level - error <= coverage.mean() <= (1 if ties else level + 1 / (n + 1) + error)


@pytest.mark.parametrize("size", [30, 200, 2000, 20000])
def test_thinning_rounds_towards_wider_and_keeps_common_levels_exact(size):
    rng = np.random.default_rng(size)
    groups = [rng.standard_cauchy(n) for n in (1, 9, 100, 2999, 5000)]
    cells = np.repeat(np.arange(5), list(map(len, groups)))
    table = Thresholds.of(tally_of(cells, np.concatenate(groups)), size)
    for level in [0.5, 0.9, 0.99, 0.9998, 0.9999, 1e-9, *rng.random(20).round(4)]:
        wanted = [*(order_statistic(scores, level) for scores in groups), np.inf]
        found = table.at(np.arange(6), level).numpy()
        assert np.all(found >= wanted) and np.all(np.isinf(found) == np.isinf(wanted))
        if level in (0.5, 0.9, 0.99, 0.9998) or size == 20000:
            np.testing.assert_allclose(found, wanted, 2e-3, 2e-3)


@pytest.mark.parametrize("harder", [1, -1])
def test_sequences_are_covered_whether_the_long_or_the_short_are_harder(harder):
    rng = np.random.default_rng(0)
    lengths = rng.integers(1, 20, 99)
    length = np.repeat(lengths, lengths)
    scores = rng.normal(size=len(length)) + harder * length / 5
    covered = scores <= Thresholds.of(tally_of(0, scores, 1 / length), 99).at(0, 0.8).numpy()
    least = min(covered.mean(), np.average(covered, weights=1 / length))
    assert 80 / 99 <= least < 0.82


def test_a_full_tally_stays_small_rounds_up_and_ignores_the_order(monkeypatch):
    monkeypatch.setattr(histogram, "_MOST_BINS", 0)
    scores, pieces = np.random.default_rng(0).normal(size=20000), Histogram()
    for part in np.array_split(np.sort(scores), 37):
        pieces.add(0, part, 1.0)
    np.testing.assert_array_equal(pieces.contents(), tally_of(0, scores).contents())
    assert len(pieces.contents()[0]) <= 1024
    assert 0 <= Thresholds.of(pieces, 1000).at(0, 0.9) - order_statistic(scores, 0.9) < 0.05


def test_merged_bins_add_little_coverage_however_many_cells_there_are(monkeypatch):
    monkeypatch.setattr(histogram, "_MOST_BINS", 0)
    scores, tally = np.abs(np.random.default_rng(0).normal(size=(30, 20000))), Histogram(30)
    tally.add(np.c_[:30], scores, 1.0)
    table = Thresholds.of(tally, 30 * 6)
    for level in (0.5, 0.8, 0.9, 0.95, 0.99):
        covered = np.mean(scores <= table.at(np.c_[:30], level), 1)
        assert tally.stride > 1 and level <= covered.min() <= covered.max() < level + 0.004


def test_each_label_has_one_key_of_its_own_in_any_form():
    large = [1e19, 2e19, -1e19, 2.0**63, 1e300, 7.0]
    keys = group_keys(np.array(large)).numpy()
    assert len(set(keys)) == len(large)
    for same in (
        large,
        list(map(int, large)),
        pd.Series(large),
        np.c_[large],
        tf.constant(large, "float64"),
    ):
        np.testing.assert_array_equal(group_keys(same), keys)
    np.testing.assert_array_equal(group_keys(np.array([10**19, 7], np.uint64)), keys[[0, 5]])
    assert len(set(group_keys([2**60, 2**60 + 1, 1.0]).numpy())) == 3


def test_the_margins_allow_for_rounding():
    assert Thresholds.of(tally_of(0, np.ones(20)), 50).at(0, 0.9) > 1.001
    assert 1.000005 < Thresholds.of(tally_of(0, np.arange(-7.0, 2)), 50).at(0, 0.9) < 1.0001


def test_rows_needed_and_the_search_in_a_graph():
    assert [rows_needed(level) for level in (0.1, 0.5, 0.9, 0.95, 0.999)] == [1, 1, 9, 19, 999]
    ascending, values = np.array([0.0, 1, 1, 1, 2, 5]), np.arange(-1, 7, 0.5)
    for search in (count_below, lambda _, values: count_below(tf.constant(ascending), values)):
        found = tf.function(search, autograph=False)(ascending, values)
        np.testing.assert_array_equal(found, np.searchsorted(ascending, values))


def test_the_odds_do_not_saturate():
    logits = np.array([[60, 0, -3], [40, 0, -3], [1, 1, 0], [-2, 0, 0.5]])
    wanted = [[special.logsumexp(np.delete(row, c)) - row[c] for c in range(3)] for row in logits]
    np.testing.assert_allclose(odds_against(tf.constant(logits, tf.float32)), wanted, 1e-5, 1e-6)


@pytest.mark.parametrize("floor, slope, least_share", [(0, 0.2, 0.6), (0.051, 0, 0)])
def test_accept_exceeds_its_error_in_at_most_a_tenth_of_the_splits(floor, slope, least_share):
    """Doubt is uniform, and the error among the rows up to `t` is `floor + slope t / 2`."""
    rng, limits = np.random.default_rng(0), []
    for doubt, chance in rng.random((200, 2, 2000)):
        table = acceptance(tally_of(chance < floor + slope * doubt, doubt))
        limits += [np.max(table.scores[(table.keys >= 0.95) & (table.keys < 1)], initial=0)]
    limits = np.array(limits)
    assert np.mean((limits > 0) & (floor + slope * limits / 2 > 0.05)) <= 0.1
    assert slope * limits.mean() >= least_share * 0.1


def test_accept_is_the_binomial_test_and_survives_an_early_mistake():
    table = acceptance(tally_of(np.arange(100) % 50 == 49, np.arange(100.0)))
    assert stats.binom.cdf(2, 100, 1 - table.keys[0]) == pytest.approx(0.1)
    table = acceptance(tally_of(np.arange(2000) < 10, np.arange(2000.0)))
    assert table.at(0, 0.95, -np.inf) >= 1999


@pytest.mark.parametrize("outputs, rows, tolerance", [(5, 2000, 0.01), (300, 400, 0.05)])
def test_the_low_rank_correlation_gives_the_variance_of_a_sum(outputs, rows, tolerance):
    errors = np.random.default_rng(0).normal(size=(rows, outputs)).cumsum(1)
    errors /= np.sqrt(np.mean(errors**2, 0))
    loadings = loadings_of(errors, np.ones((rows, 1)))
    own = 1 - np.sum(loadings**2, 1)
    assert own.min() > 0 and loadings.shape[1] <= 32
    correlation = loadings @ loadings.T + np.diag(own)
    np.testing.assert_allclose(correlation, errors.T @ errors / rows, atol=tolerance)
    assert correlation.sum() == pytest.approx(np.mean(errors.sum(1) ** 2), 0.01)
