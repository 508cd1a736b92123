"""`conformalize` for another mix of rows."""

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from scipy import special

from keras_nnip import UncertaintyWarning, attach, audit, calibrate, conformalize, report
from keras_nnip._conformal.balance import balancing_weights, uncovered
from keras_nnip._conformal.histogram import Histogram
from keras_nnip._conformal.thresholds import Thresholds
from tests import support

pytestmark = [
    pytest.mark.usefixtures("untraced"),
    pytest.mark.filterwarnings("error::keras_nnip.UncertaintyWarning"),
]
NAMES = ["age", "dose", "site"]


def rows(count, seed, share=0.03, noise=1.0):
    """The rows with a `site` above 1.88 are noisier, and a `share` of all."""
    rng = np.random.default_rng(seed)
    x, odd = rng.normal(size=(count, 3)).astype("float32"), rng.random(count) < share
    x[:, 2] = special.ndtri(np.where(odd, rng.uniform(0.97, 1, count), rng.uniform(0, 0.97, count)))
    return (
        pd.DataFrame(x, columns=NAMES),
        x[:, 0] + np.where(odd, noise, 0.2) * rng.normal(size=count),
        odd,
    )


def _regression():
    model = attach(support.linear([[1], [0], [0]]), num_points=16)
    calibrate(model, *rows(500, 0, noise=0.2)[:2])
    return model


regression = support.restoring(_regression)


def weighted_quantile(scores, weights, level):
    """That of Tibshirani et al., for a new row that is as heavy as any."""
    order = np.argsort(scores)
    reached = np.cumsum(weights[order]) >= level * (weights.sum() + weights.max()) - 1e-9
    return scores[order][reached.argmax()] if reached.any() else np.inf


@pytest.mark.parametrize("seed", range(5))
def test_thresholds_are_weighted_quantiles(seed):
    rng, histogram = np.random.default_rng(seed), Histogram()
    scores, weights = rng.normal(size=300), rng.random(300) ** (3**seed)
    histogram.add(0, scores, weights / weights.max())
    thresholds = Thresholds.of(histogram, 2000, weighted=True)
    for level in (0.5, 0.8, 0.9, 0.99):
        wanted = weighted_quantile(scores, weights, level)
        assert float(thresholds.at(0, level)) == pytest.approx(wanted, abs=1e-3)


def coverage(model, x, y, **arguments):
    low, high = model(x).interval(**arguments)
    return np.mean((low[:, 0] <= y) & (y <= high[:, 0]))


def test_given_and_learnt_weights_cover_a_population_in_which_a_noisy_few_are_half(regression):
    (x, y, odd), (x_new, y_new, _) = rows(6000, 1), rows(4000, 2, share=0.5)
    conformalize(regression, x, y)
    assert coverage(regression, x_new, y_new) < 0.7
    weights = np.where(odd, 0.5 / 0.03, 0.5 / 0.97)
    summary = conformalize(regression, x, y, weights=weights)
    assert (summary.guarantee, summary.conformal_rows) == ("weighted", 6000)
    assert summary.effective_rows == pytest.approx(weights.sum() ** 2 / (weights @ weights))
    assert coverage(regression, x_new, y_new) == pytest.approx(0.9, abs=0.03)
    assert "estimate" not in str(summary) and summary == report(regression)
    summary = conformalize(regression, x, y, population=x_new[NAMES[::-1]])
    assert coverage(regression, x_new, y_new) == pytest.approx(0.9, abs=0.03)
    assert summary.guarantee == "weighted" and "estimate" in str(report(regression))
    assert "estimate with learnt weights" in audit(regression, x_new[:300], y_new[:300]).to_html()
    assert np.mean(regression(x_new).p_value() <= 0.1) == pytest.approx(0.1, abs=0.04)


def test_only_the_ratios_count_and_a_weight_of_0_leaves_a_row_out(regression):
    x, y, _ = rows(300, 3)

    def answers(*data, **given):
        rows = conformalize(regression, *data, **given).conformal_rows
        return np.r_[rows, np.ravel([*regression(x).interval(0.87), regression(x).p_value()])]

    plain = answers(x[:200], y[:200])
    np.testing.assert_allclose(answers(x, y, weights=7 * (np.arange(300) < 200)), plain, rtol=1e-5)
    # In each group, the weights are all alike.
    groups = np.arange(300) % 2
    conformalize(regression, x, y, groups=groups, weights=1000.0**groups)
    assert coverage(regression, x, y, groups=groups) == pytest.approx(136 / 150)


def test_too_few_effective_rows_give_the_widest_answer(regression):
    x, y, _ = rows(300, 3)
    assert conformalize(regression, x, y, weights=0.7 ** np.arange(300)[::-1]).effective_rows < 6
    with pytest.warns(UncertaintyWarning, match="at least 9 held-out rows.*With weights"):
        assert np.isinf(regression(x).interval(0.9)).all()


def test_bad_weights_and_populations_are_clear_errors_that_change_nothing(regression):
    (x, y, _), before, ones = rows(300, 3), regression.get_weights(), np.ones(300)
    stream = tf.data.Dataset.from_tensor_slices((x.to_numpy(), y)).batch(300)
    beyond = rows(300, 4)[0].assign(dose=lambda table: table.dose + 6 * (table.index < 100))
    for message, given in [
        ("negative", {"weights": -ones}),
        ("NaN", {"weights": np.nan * ones}),
        ("all 0", {"weights": 0 * ones}),
        ("each of the 300 rows", {"weights": ones[1:]}),
        ("each of the 300 rows", {"weights": np.c_[ones, ones]}),
        ("each of the 300 rows", {"x": stream, "y": None, "weights": np.ones(301)}),
        ("must be numbers", {"weights": 300 * ["heavy"]}),
        ("orders", {"weights": pd.Series(ones)[::-1]}),
        ("either", {"weights": ones, "population": x}),
        ("shuffled", {"x": stream.shuffle(5), "y": None, "population": x}),
        (r"do not cover.*: 3\d% in column 'dose'\.", {"population": beyond}),
    ]:
        with pytest.raises(ValueError, match=message):
            conformalize(regression, **{"x": x, "y": y} | given)
    support.assert_same_weights(regression, before)


def test_sets_and_decisions_are_weighted_too():
    def labelled(count, seed, share):
        """In the odd rows, the label is a coin's."""
        x, y, odd = rows(count, seed, share)
        return x, np.where(odd, np.arange(count) % 2, y > 0), odd

    model = attach(
        support.linear([[8], [0], [0]], "sigmoid"), num_points=16, likelihood="bernoulli"
    )
    calibrate(model, *labelled(500, 0, 0)[:2])
    (x, y, odd), (x_new, y_new, _) = labelled(6000, 1, 0.1), labelled(4000, 2, 0.5)
    conformalize(model, x, y, weights=np.where(odd, 9, 1))
    dist = model(x_new)
    assert np.mean(np.asarray(dist.prediction_set(0.9))[range(4000), y_new]) > 0.88
    right = (dist.numpy()[:, 0] > 0.5) == y_new
    with pytest.warns(UncertaintyWarning, match="no row is accepted"):
        assert not np.any(dist.accept(0.02)) or right[np.asarray(dist.accept(0.02))].mean() > 0.98
    marks = np.asarray(dist.select(0.65))[:, 1]
    assert marks.mean() > 0.2 and y_new[marks].mean() > 0.65


@pytest.mark.parametrize("seed", range(5))
def test_learnt_weights_follow_a_tilt_and_ignore_chance(seed):
    held_out, same, moved = np.random.default_rng(seed).normal(size=(3, 2000, 10))
    assert np.ptp(balancing_weights(held_out, same)) * 2000 < 0.7
    moved[:, 3] += 1
    weights = balancing_weights(held_out, moved)
    assert weights @ held_out[:, 3] == pytest.approx(1, abs=0.15)
    assert not uncovered(held_out, moved, weights, 0).any()


def test_small_categories_that_the_held_out_rows_lack_add_up():
    held_out, population = (
        np.eye(12)[np.arange(1000) % 2],
        np.eye(12)[np.r_[:12].repeat([300, 300] + 10 * [40])],
    )
    shares = uncovered(held_out, population, np.full(1000, 1 / 1000), 0)
    np.testing.assert_allclose(shares, [0, 0] + 10 * [0.04])


@pytest.mark.parametrize("seed", range(5))
def test_a_long_tail_of_repeated_rows_is_covered(seed):
    rng = np.random.default_rng(seed)
    held_out, others = np.exp(rng.normal(size=(2, 2000, 1)) + rng.normal(size=(2, 2000, 8)) / 3)
    chances = np.where(others[:, 0] > np.quantile(others[:, 0], 0.97), 32, 1)
    population = rng.choice(others, 2000, p=chances / chances.sum())
    assert not uncovered(held_out, population, balancing_weights(held_out, population), 0).any()


def test_ids_are_uncovered_only_beyond_chance():
    rng, weights = np.random.default_rng(0), np.full(500, 1 / 500)
    many, few = (rng.integers(count, size=(2, 500, 1)) for count in (2000, 10))
    assert not uncovered(*many, weights, 1).any()
    assert uncovered(2 * few[0], few[1], weights, 1) == pytest.approx(0.5, abs=0.06)
