"""The arithmetic of `track`, on outcomes whose law is known."""

import numpy as np
import pytest
from scipy import special, stats

from keras_nnip._conformal.adaptive import Outcomes, Tracker
from keras_nnip._conformal.nonconformity import SIDES
from keras_nnip._core.layout import Layout, zeros_for
from keras_nnip._format.blocks import entries_of
from keras_nnip._likelihoods import LIKELIHOODS


class Series:
    """One output, which is predicted to be a standard normal."""

    def __init__(self, level=0.9):
        self.level = level
        layout = Layout("nodes", 1, 1, 1, 1, 1)
        entries = entries_of(layout, LIKELIHOODS["gaussian"])
        self.blocks = {
            b: zeros_for(entries[b]) for b in ("tracking", "tracked_groups", "conformal")
        }

    @property
    def factor(self):
        return float(np.exp(self.blocks["tracking"].log_factors[0]))

    def track(self, y, row=None, keys=None):
        y = np.tile(np.reshape(y, (-1, 1)), 2)  # the output, and the sum
        tracker = Tracker(self.blocks, self.level, None if keys is None else np.unique(keys))
        row = np.arange(len(y)) if row is None else row
        self.blocks |= tracker.blocks(Outcomes(y, 0 * y, 0 * y), row, keys)

    def limit(self, level, side="both"):
        z = special.ndtri((1 + level) / 2 if side == "both" else level)
        margin = self.blocks["tracking"].margins.at(z, SIDES.index(side), 0)
        return self.factor * (z + float(margin))

    def covers(self, days):
        """Each day's share, by the interval from before its outcomes."""
        found = []
        for y in days:
            found += [np.mean(np.abs(y) <= self.factor * special.ndtri((1 + self.level) / 2))]
            self.track(y)
        return np.array(found)


@pytest.mark.parametrize(("rows", "days"), [(1, 700), (30, 200), (300, 200)])
@pytest.mark.parametrize("shared", ["shock", "volatility"])
def test_the_issued_intervals_keep_the_level_when_a_calls_rows_err_together(rows, days, shared):
    rng = np.random.default_rng(rows)
    common, own = rng.normal(size=(days, 1)), rng.normal(size=(days, rows))
    y = (common + own / 2) / 1.118 if shared == "shock" else own * np.exp(common / 2)
    assert 0.88 < Series().covers(y).mean() < 0.92


def test_stragglers_between_large_calls_do_not_turn_those_into_histories():
    rng = np.random.default_rng(0)
    days = [rng.normal() + rng.normal(size=size) / 2 for size in 60 * [300, *10 * [1]]]
    assert 0.87 < Series().covers(days)[::11].mean() < 0.93


@pytest.mark.parametrize("sd", [1 / 3, 1, 5])
@pytest.mark.parametrize("before", [[], 30 * [1], [5000, 3000]], ids=["first", "rows", "histories"])
def test_one_long_history_reaches_the_level(sd, before):
    rng, series = np.random.default_rng(0), Series()
    for size in before:
        series.track(rng.normal(size=size))
    series.track(sd * rng.normal(size=3000))
    assert 0.85 < 2 * special.ndtr(series.limit(0.9) / sd) - 1 < 0.95


def test_a_history_ends_where_its_rows_would_one_by_one():
    y = np.random.default_rng(0).normal(size=400) * np.geomspace(1, 3, 400)
    whole, single = Series(0.8), Series(0.8)
    whole.track(y)
    assert 0.7 < single.covers(y[:, None]).mean() < 0.81
    assert whole.factor == pytest.approx(single.factor)
    assert whole.limit(0.99) == pytest.approx(single.limit(0.99))


@pytest.mark.parametrize(
    "law", [stats.t(2.5, scale=0.3), stats.norm(0.4, 0.2), stats.uniform(-2, 4), stats.norm()]
)
def test_other_levels_and_sides_hold_when_the_shape_is_wrong(law):
    series = Series()
    series.track(law.rvs(4000, np.random.default_rng(0)))
    levels = 0.3, 0.5, 0.8, 0.9, 0.95, 0.99
    for level in levels:
        both, upper, lower = (series.limit(level, side) for side in SIDES)
        held = [law.cdf(both) - law.cdf(-both), law.cdf(upper), law.sf(-lower)]
        assert min(held if level > 0.5 else held[:1]) > level - 0.2 * np.sqrt(level * (1 - level))
    for side in SIDES:
        assert np.all(np.diff([series.limit(level, side) for level in levels]) >= -1e-12)


def test_each_groups_history_may_come_in_a_call_of_its_own():
    rng, series, sds = np.random.default_rng(0), Series(), np.tile([0.5, 3], 10)
    for key, sd in enumerate(sds):
        series.track(sd * rng.normal(size=400), keys=np.full(400, float(key)))
    found = np.exp(series.blocks["tracked_groups"].log_factors[:20, 0])
    assert np.median(np.abs(np.log(found / sds))) < 0.15


def test_a_factor_cannot_shrink_without_end_and_a_sequence_makes_one_step():
    series, sequence = Series(0.5), Series()
    series.track(np.zeros(1000))
    assert series.factor == pytest.approx(0.01)
    sequence.track([4.0, 0.5], row=np.zeros(2, int))
    assert np.log(sequence.factor) == pytest.approx(0.02 * (0.5 - 0.1))
