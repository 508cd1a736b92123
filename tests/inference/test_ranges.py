"""Missing and censored targets, against a known truth and against the same rows without them."""

import numpy as np
import pytest
import tensorflow as tf
from scipy import optimize, special, stats

from keras_nnip import attach, audit, calibrate, conformalize, report, track, update
from keras_nnip._inference.ranges import _linearised
from keras_nnip._likelihoods.johnson_su import Warped
from tests import support

pytestmark = [
    pytest.mark.usefixtures("untraced"),
    pytest.mark.filterwarnings("error::keras_nnip.UncertaintyWarning"),
]
SLOPES = np.array([[1, 0.0], [0, 1], [0, 0]])


def rows(count, seed, missing=(0, 0)):
    """The network misses a wave in the first output. The two outputs' noise is correlated."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(count, 3)).astype("float32")
    noise = rng.multivariate_normal([0, 0], [[1, 0.8], [0.8, 1]], count) * [0.2, 0.3]
    y = x @ SLOPES + noise + np.sin(2 * x[:, 1:2]) * [0.3, 0]
    return x, np.where(rng.random(y.shape) < missing, np.nan, y)


def covered(y, interval):
    return np.mean((np.asarray(interval[0]) <= y) & (y <= np.asarray(interval[1])), 0)


def headed(training, validation=None, slopes=SLOPES, activation=None, **head):
    model = attach(support.linear(slopes, activation), num_points=16, **head)
    calibrate(model, *training, validation_data=validation)
    return model


MOSTLY = (0.8, 0.3)
TRAINING, VALIDATION, NEW = rows(5000, 0, MOSTLY), rows(1000, 1, MOSTLY), rows(4000, 2)
masked = support.restoring(lambda: headed(TRAINING, VALIDATION))


def test_each_output_is_as_good_as_its_known_rows_allow(masked):
    dist, y = masked(NEW[0]), NEW[1]
    np.testing.assert_allclose(covered(y, dist.interval()), 0.9, atol=0.03)
    np.testing.assert_allclose(np.mean(np.abs(y - dist) < 1.645 * dist.stddev(), 0), 0.9, atol=0.03)
    # The wave is found, which stand-ins around the network would hide.
    errors = np.std(y - dist.predictive().mean(), 0)
    np.testing.assert_allclose(errors, [0.2, 0.3], rtol=0.05)
    assert np.mean(dist.total().stddev() ** 2) == pytest.approx(np.var((y - dist).sum(1)), rel=0.15)
    summary, lacking = report(masked), np.isnan(TRAINING[1])
    assert summary.missing == tuple(lacking.sum(0)) and summary.rows == np.sum(~lacking.all(1))
    assert f"Missing targets, by output: {summary.missing[0]:,}" in str(summary)


def test_guarantees_rest_on_known_rows_and_bands_and_totals_on_complete_ones(masked):
    x, y = rows(600, 3, MOSTLY)
    full, complete = np.nan_to_num(y), ~np.isnan(y).any(1)

    def answers(x, y):
        conformalize(masked, x, y)
        dist = masked(NEW[0][:5])
        return map(
            np.array, [dist.interval(), dist.interval(simultaneous=True), dist.total().interval()]
        )

    each, *joint = answers(x, y)
    assert report(masked).conformal_rows == np.sum(~np.isnan(y).all(1))
    np.testing.assert_allclose(joint[0], list(answers(x[complete], y[complete]))[1], rtol=1e-4)
    np.testing.assert_allclose(joint[1], masked(NEW[0][:5]).total().interval(), rtol=1e-4)
    known = ~np.isnan(y[:, 0])
    full[:, 1] = x[:, 1]
    np.testing.assert_allclose(
        each[..., 0], next(answers(x[known], full[known]))[..., 0], rtol=1e-4
    )


def test_audit_scores_the_known_targets(masked):
    x, y = rows(1500, 4, (0.8, 0))
    found, (low, high) = audit(masked, x, y), map(np.asarray, masked(x).interval())
    assert found.coverage == pytest.approx(np.sum((low <= y) & (y <= high)) / np.isfinite(y).sum())
    assert found.observed["mae"] == pytest.approx(np.nanmean(np.abs(y - x @ SLOPES)), rel=1e-4)
    assert not found.warnings and "Output 0" in found.to_html()
    assert "output 0" in audit(masked, x, np.add(y, [0.5, 0])).warnings[-1]
    assert audit(masked, x, y * [np.nan, 1]).coverage == pytest.approx(0.9, abs=0.03)


def test_track_moves_only_the_outputs_that_came(masked):
    x, y = rows(200, 5)
    before = np.ptp(masked(x).interval(), 0)
    track(masked, x, y * [np.nan, 1] + 1)
    growth = np.mean(np.ptp(masked(x).interval(), 0) / before, 0)
    assert growth[0] == pytest.approx(1) and growth[1] > 1.5


def test_update_learns_nothing_of_an_output_that_it_did_not_see(masked):
    x, y = rows(300, 6)
    x, y = x / 3 + [0, 7, 0], y / 3 + [np.nan, 7]
    before, missing = np.ptp(masked(x).interval(), 0).mean(0), report(masked).missing
    update(masked, x, y)
    shrinkage = np.ptp(masked(x).interval(), 0).mean(0) / before
    assert shrinkage[0] > 0.7 and shrinkage[1] < 0.5
    assert report(masked).missing == (missing[0] + 300, missing[1])


def test_an_output_with_no_known_target_raises_and_changes_nothing(masked):
    (x, y), before = rows(200, 7), masked.get_weights()
    for function in (calibrate, conformalize):
        with pytest.raises(ValueError, match="Output 1 has no known target"):
            function(masked, x, y * [1, np.nan])
    for function in (update, track):
        with pytest.raises(ValueError, match="NaN"):
            function(masked, x, y * np.nan)
    support.assert_same_weights(masked, before)


def test_error_bars_widen_where_an_output_was_never_measured():
    def hidden(x, y):
        return x, np.where((x[:, 1:2] > 0) & [True, False], np.nan, y)

    model, (x, y) = headed(hidden(*rows(800, 0)), hidden(*rows(200, 1))), NEW
    for side in (x[:, 1] > 0.5, x[:, 1] < 0):
        assert covered(y[side], model(x[side]).interval())[0] > 0.86
    assert np.median(model(x[side]).predictive().stddev()[:, 0]) < 0.25


def test_the_report_doubts_the_total_of_outputs_that_never_came_together():
    x, y = rows(200, 0)
    apart = np.where(np.eye(2)[np.arange(200) % 2], y, np.nan)
    assert "total() and multivariate()" in str(report(headed((x, apart))))


def test_an_output_with_a_handful_of_targets_is_wide_or_refused():
    def only(count, x, y):
        return x, np.where(np.c_[: len(x)] < [count, len(x)], y, np.nan)

    with pytest.raises(ValueError, match="Output 0 has only 3 known targets"):
        headed(only(3, *rows(300, 0)))
    assert covered(NEW[1], headed(only(15, *rows(300, 0)))(NEW[0]).interval())[0] > 0.87
    # Validation rows that lack it say nothing of it.
    model = headed(rows(300, 0), only(0, *rows(100, 1)))
    assert covered(NEW[1], model(NEW[0]).interval())[0] == pytest.approx(0.9, abs=0.06)


def test_counts_may_be_missing():
    rng, x = np.random.default_rng(0), rows(3000, 0)[0]
    y = rng.poisson(np.exp(x @ SLOPES / 2)).astype(float)
    given = np.where(rng.random(y.shape) < (0.7, 0), np.nan, y)[:1000]
    model = headed((x[:1000], given), None, SLOPES / 2, "exponential", likelihood="poisson")
    dist = model(x[1000:]).predictive()
    best = stats.poisson(np.exp(x[1000:] @ SLOPES / 2)).logpmf(y[1000:]).mean(0)
    np.testing.assert_allclose(np.mean(dist.log_prob(y[1000:]), 0), best, atol=0.04)


def test_a_missing_label_is_not_a_0():
    rng, x = np.random.default_rng(0), rows(4000, 0)[0]
    truth = special.expit(2 * x @ SLOPES - [1, 0])
    y = np.where(rng.random(truth.shape) < (0.8, 0.1), np.nan, rng.random(truth.shape) < truth)
    model = headed((x[:2000], y[:2000]), None, SLOPES, "sigmoid", likelihood="bernoulli")
    assert np.abs(model(x).probs() - truth).mean(0).max() < 0.05
    conformalize(model, x[2000:], y[2000:])
    dist = model(x)
    sets, marks = np.asarray(dist.prediction_set(by_class=True)), np.asarray(dist.select(0.6))
    np.testing.assert_allclose(np.sum(sets * truth, 0) / truth.sum(0), 0.9, atol=0.05)
    assert marks.any(0).all() and np.all(np.sum(marks * truth, 0) / marks.sum(0) > 0.6)
    found, known = audit(model, x, y, precisions=[0.6]), ~np.isnan(y)
    assert found.observed["accuracy"] == pytest.approx(np.mean(((x @ SLOPES > 0) == y)[known]))
    right = np.sum(marks & (y == 1), 0) / np.sum(marks & known, 0)
    np.testing.assert_allclose(found.decisions["select_60"]["right"], right)


def test_newton_steps_on_the_stand_ins_reach_the_tobit_estimate():
    true, limits = np.random.default_rng(0).normal([[1], [1.3]], 1, (2, 500))
    values, censored, mean = np.minimum(true, limits), true > limits, 0.0
    for _ in range(6):
        dist = Warped(*(tf.constant(v, tf.float64) for v in (mean, 1, 0, 0, -np.inf, np.inf)))
        stand_ins, worth = _linearised(dist, tf.constant(values))
        mean = np.average(np.where(censored, stand_ins, values), 0, np.where(censored, worth, 1))

    def cost(mean):
        return -np.where(
            censored, stats.norm.logsf(values, mean), stats.norm.logpdf(values, mean)
        ).sum()

    assert mean == pytest.approx(optimize.minimize_scalar(cost).x, abs=1e-4)


def times(count, seed):
    """True values, and the same with a third censored."""
    x, y = rows(count, seed)
    true, limit = y[:, :1], x[:, :1] + np.random.default_rng(seed + 50).normal(0.2, 0.4, (count, 1))
    return x, np.c_[np.minimum(true, limit), true <= limit], true


survival = support.restoring(
    lambda: headed(times(1000, 0)[:2], times(400, 1)[:2], 0.8 * SLOPES[:, :1], censored=True)
)


def test_answers_are_about_the_true_value(survival):
    x, y, true = times(4000, 2)
    dist, centre = survival(x), x[:, :1] + 0.3 * np.sin(2 * x[:, 1:2])
    assert covered(true, dist.interval()) == pytest.approx(0.9, abs=0.03)
    assert np.mean(dist.variance()) == pytest.approx(np.mean((true - dist) ** 2), rel=0.15)
    at = centre + 0.2
    assert np.mean(dist.predictive().survival_function(at)) == pytest.approx(0.16, abs=0.04)
    found = audit(survival, x, y)
    assert found.coverage == pytest.approx(covered(true, dist.interval())[0], abs=0.02)
    assert not found.warnings and f"{np.sum(y[:, 1] == 0):,} targets are censored" in str(found)
    update(survival, x, y)
    assert abs(np.mean(survival(x).predictive().mean() - centre)) < 0.02
    assert covered(true, survival(x).interval()) == pytest.approx(0.9, abs=0.03)


def test_censored_targets_guarantee_a_lower_bound_and_no_more(survival):
    x, y, true = times(999, 3)
    conformalize(survival, x, y)
    dist = survival(x)
    low, high = dist.interval(0.9, side="lower")
    assert np.sum(y[:, :1] >= low) == 900 and np.all(np.isinf(high))
    assert audit(survival, x, y).coverage == pytest.approx(np.mean(true >= low), abs=0.02)
    for refused in (dist.interval, dist.total().interval, lambda: dist.interval(side="upper")):
        with pytest.raises(ValueError, match='side="lower"'):
            refused()
    with pytest.raises(ValueError, match="censored targets do not tell"):
        track(survival, x, y)


def test_bad_flags_are_clear_errors_that_change_nothing(survival):
    (x, y, _), before = times(100, 4), survival.get_weights()
    for function in (calibrate, update, conformalize, audit):
        for bad, message in [(y[:, ::-1], "neither 0 nor 1"), (y[:, 0], "last axis of 2")]:
            with pytest.raises(ValueError, match=message):
                function(survival, x, bad)
    with pytest.raises(ValueError, match="no known target"):
        calibrate(survival, x, y * [1, 0])
    support.assert_same_weights(survival, before)
    with pytest.raises(ValueError, match="for one output"):
        attach(support.linear(SLOPES), censored=True)
    with pytest.raises(ValueError, match="censored=True"):
        calibrate(attach(support.linear(SLOPES[:, :1])), x, y)


def test_it_is_not_sure_of_values_above_a_limit_that_no_row_passed():
    x = rows(2000, 0)[0]
    # Some observed values tie with the limit, which does not make it the greatest.
    true = np.round(x[:, :1] + 0.1 * np.random.default_rng(1).normal(size=(2000, 1)), 1)
    y = np.c_[np.minimum(true, 0.4), true <= 0.4]
    model, above = headed((x[:600], y[:600]), None, SLOPES[:, :1], censored=True), true[:, 0] > 0.45
    assert covered(true[above], model(x[above]).interval()) > 0.8
    assert np.median(np.ptp(model(x[~above]).interval(), 0)) < 0.5
