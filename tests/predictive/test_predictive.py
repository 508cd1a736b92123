"""`predictive()`, through the public interface, on networks whose weights are set by hand."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from scipy import stats

from keras_nnip import attach, calibrate, plots, report, update
from tests import support

_RNG = np.random.default_rng


def _linear(matrix, bias=0.0, activation=None, steps=()):
    """`x @ matrix + bias`, through ReLU units."""
    matrix = np.array(matrix, "float32")
    (width, outputs), eye = matrix.shape, np.eye(len(matrix))
    layers = keras.layers.Dense(2 * width, "relu"), keras.layers.Dense(outputs, activation)
    model = keras.Sequential([keras.Input((*steps, width)), *layers])
    first = np.c_[eye, -eye], np.zeros(2 * width)
    model.set_weights([*first, np.r_[matrix, -matrix], bias + np.zeros(outputs)])
    return model


def _calibrated(plain, rows, validation=None, **head_args):
    model = attach(plain, **{"num_points": 32, **head_args})
    calibrate(model, *rows, validation_data=validation)
    return model


def _inputs(count, seed, width=2):
    return _RNG(seed).uniform(-1, 1, (count, width)).astype("float32")


def _coverage(dist, y, level):
    low, high = dist.interval(level)
    return np.mean((low <= y) & (y <= high))


def _truth(x):
    """The network knows only the trend. The noise is skewed, and grows with the first column."""
    return stats.lognorm(0.6, 3 * x[:, :1] + np.sin(4 * x[:, 1:]), 0.2 * np.exp(x[:, :1]))


def _skewed(count, seed):
    x = _inputs(count, seed)
    return x, _truth(x).rvs(random_state=seed).astype("float32")


@pytest.fixture(scope="module")
def skewed():
    return _calibrated(_linear([[3], [0]]), _skewed(700, 0), _skewed(300, 1))


@pytest.mark.parametrize("validated", [True, False])
def test_it_finds_the_centre_scale_and_shape_that_the_network_missed(skewed, validated):
    model = skewed if validated else _calibrated(_linear([[3], [0]]), _skewed(700, 0))
    x, y = _skewed(3000, 2)
    dist, truth = model(x), _truth(x)
    found = dist.predictive()
    np.testing.assert_allclose(dist.mean(), 3 * x[:, :1], atol=1e-6)
    assert np.std(found.mean() - truth.mean()) < 0.07
    assert np.mean(truth.logpdf(y) - found.log_prob(y)) < 0.2
    low, median, high = (found.quantile(level).numpy() for level in (0.05, 0.5, 0.95))
    assert np.mean(high - median) > 1.5 * np.mean(median - low)
    assert np.corrcoef(np.log(high - low)[:, 0], x[:, 0])[0, 1] > 0.8
    for level in (0.5, 0.9):
        assert _coverage(dist, y, level) == pytest.approx(level, abs=0.05)


def test_far_away_it_returns_to_the_network_with_wide_heavy_tails(skewed):
    dist = skewed(np.float32([[0, 0], [0, 30]]))
    quartile, end = (np.ptp(dist.interval(level), axis=0)[:, 0] for level in (0.5, 0.99))
    assert quartile[1] > 20 * quartile[0] and end[1] / quartile[1] > 7
    assert abs(dist.predictive().quantile(0.5)[1] - dist.mean()[1]) < 0.05 * quartile[1]


def test_the_report_scores_it_beside_the_normal(skewed):
    (x, y), found = _skewed(3000, 2), report(skewed)
    fresh = skewed(x).predictive()
    draws = fresh.sample(40, seed=(0, 0)).numpy()
    crps = np.abs(draws - y).mean() - np.abs(draws[1:] - draws[:-1]).mean() / 2
    assert found.predictive_crps == pytest.approx(crps, rel=0.15)
    assert found.predictive_nll == pytest.approx(-np.mean(fresh.log_prob(y)), abs=0.2)
    assert found.predictive_crps < found.crps / 3 and 0.92 < found.predictive_coverage < 0.98
    assert "predictive(): CRPS" in str(found)


def test_plots_show_it(skewed):
    x, y = _skewed(2000, 2)
    errors = [
        np.abs(np.diff(plots.reliability(skewed, x, y, predictive=p).lines[1].get_xydata())).max()
        for p in (True, False)
    ]
    assert errors[0] < 0.05 < 0.1 < errors[1]
    model = _calibrated(_linear([[1]]), (x[:99, :1], np.abs(y[:99])), bounds=(0, None))
    band = plots.band(model, x[:99, :1], limits=(-3, 3), predictive=True).collections[0]
    assert band.get_paths()[0].vertices[:, 1].min() == 0


@support.about_tensorflow
def test_it_survives_xla_and_a_reload_and_follows_update(skewed, tmp_path):
    skewed.save(tmp_path / "model.keras")
    model, query = keras.saving.load_model(tmp_path / "model.keras"), tf.constant([[0.0, 3.0]])
    compiled = tf.function(lambda x: tf.concat(model(x).interval(0.9), 1), jit_compile=True)
    before = compiled(query).numpy()[0]
    np.testing.assert_allclose(before, np.ravel(skewed(query).interval(0.9)), rtol=1e-3)
    x = query + 0.2 * _inputs(60, 3)
    update(model, x, 4 + 3 * x[:, 0])
    after = compiled(query).numpy()[0]
    assert after[0] < 4 < after[1] and np.ptp(after) < np.ptp(before) / 2


def test_it_learns_which_columns_matter():
    x = _inputs(900, 0, 10)
    y = np.sin(5 * x[:, :1])
    model = _calibrated(_linear(np.full((10, 1), 0.01)), (x[:400], y[:400]))
    assert np.std(model(x[400:]).predictive().mean() - y[400:]) < 0.02


def test_validation_rows_overrule_training_rows_that_look_too_easy():
    x = _inputs(1300, 0)
    y = x[:, :1] + np.r_[300 * [0.01], 1000 * [0.5]][:, None] * _RNG(1).normal(size=(1300, 1))
    model = _calibrated(_linear([[1], [0]]), (x[:300], y[:300]), (x[300:360], y[300:360]))
    assert _coverage(model(x[360:]), y[360:], 0.9) > 0.8


def test_each_output_and_step_has_its_own_scale_and_bounds():
    rng, noise = _RNG(0), np.array([0.01, 100, 1])
    x = rng.uniform(-1, 1, (600, 4, 2)).astype("float32")
    y = x[..., :1] * noise + noise * rng.normal(size=(600, 4, 3))
    y[..., 2] = np.maximum(y[..., 2], 0)
    plain = _linear([noise, 0 * noise], steps=[4])
    rows, bounds = (x[:150], y[:150]), ([-np.inf, -np.inf, 0], None)
    found = _calibrated(plain, rows, (x[150:200], y[150:200]), bounds=bounds)(x[200:]).predictive()
    assert found.batch_shape == (400, 4, 3)
    np.testing.assert_allclose(np.median(found.stddev(), (0, 1))[:2], noise[:2], rtol=0.12)
    assert np.abs(found.prob(0.0)[..., 2] - stats.norm.cdf(-x[200:, :, 0])).mean() < 0.08


def test_rows_count_by_their_weights():
    x, upper = _inputs(400, 0), np.arange(400) % 2
    y = upper + 0.1 * _RNG(0).normal(size=400)
    model = attach(_linear([[0.01], [0]]), num_points=16)
    calibrate(model, x, y, sample_weight=1 + 30.0 * upper)
    assert np.median(model(x).predictive().quantile(0.5)) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize(("rows", "method"), [(10, "full"), (60, "units")])
@pytest.mark.filterwarnings("ignore:The units explain")
def test_with_few_rows_or_no_points_it_is_the_normal(rows, method):
    x, y = _skewed(rows, 0)
    dist = _calibrated(_linear([[3], [0]]), (x, y), method=method)(x)
    np.testing.assert_allclose(dist.predictive().quantile(0.9), dist.quantile(0.9), atol=1e-4)


def test_a_constant_target_gets_a_narrow_interval_around_it():
    x, y = _inputs(60, 0), np.full(60, 7.0)
    model = _calibrated(_linear([[0], [0]], 7), (x[:40], y[:40]), (x[40:], y[40:]))
    low, high = model(x[:40]).interval(0.9)
    assert np.all((low > 6.99) & (low <= 7) & (high >= 7) & (high < 7.01))


def test_the_report_hints_at_bounds_when_intervals_cross_zero():
    rows, plain = (_inputs(100, 0), _RNG(0).exponential(size=100) ** 2), _linear([[0.1], [0]], 2)
    assert "bounds=(0, None)" in str(report(_calibrated(plain, rows)))
    assert "bounds" not in str(report(_calibrated(plain, rows, bounds=(0, None))))


@pytest.mark.parametrize(("rate", "size"), [(0.1, 1e6), (5, 1.0), (300, 20.0)])
def test_counts_are_level_with_the_negative_binomial_that_made_them(rate, size):
    x = _inputs(6000, 0)
    truth = stats.nbinom(size, size / (size + rate * np.exp(x[:, :1])))
    y, plain = truth.rvs(random_state=1), _linear([[1], [0]], np.log(rate), "exponential")
    model = _calibrated(
        plain, (x[:1200], y[:1200]), (x[1200:1600], y[1200:1600]), likelihood="poisson"
    )
    dist = model(x)
    assert np.mean((truth.logpmf(y) - dist.predictive().log_prob(y))[1600:]) < 0.03
    assert np.mean(dist.predictive().mean()) == pytest.approx(y[:1600].mean(), rel=0.15)
    ends = np.array(dist.interval(0.9))
    assert (ends == ends.round()).all() and ends.min() >= 0 and _coverage(dist, y, 0.9) > 0.88


def test_only_whole_targets_make_a_poisson_loss_mean_counts():
    x, y = _inputs(60, 0), _RNG(0).poisson(3, 60)
    plain = _linear([[0.1], [0]], 1, "exponential")
    plain.compile(loss="poisson")
    for targets, whole in ((y, True), (y + 0.3, False)):
        high = _calibrated(plain, (x, targets))(x).interval(0.9)[1].numpy()
        assert (high == high.round()).all() == whole
    with pytest.raises(ValueError, match="must be counts"):
        _calibrated(plain, (x, y + 0.3), likelihood="poisson")


def test_a_classifiers_probabilities_may_change_the_class_but_its_mean_does_not():
    x = _inputs(1500, 0)
    y = np.where(x[:, 1] > 0.4, 2, x[:, 0] > 0)
    plain = _linear([[-4, 4, 0], [0, 0, 0]], activation="softmax")
    dist = _calibrated(plain, (x[:400], y[:400]), (x[400:600], y[400:600]))(x[600:])
    assert np.mean(dist.predictive().mode() == y[600:]) > 0.95
    np.testing.assert_array_equal(np.argmax(dist.mean(), 1), x[600:, 0] > 0)


def test_the_normal_allows_for_a_change_of_trend_and_opens_between_clusters():
    x = _inputs(300, 0, 1)
    x += np.sign(x)
    model = _calibrated(_linear([[1]]), (x, x + 0.05 * _RNG(1).normal(size=x.shape)))
    beyond = np.linspace(2, 5, 50, dtype="float32")[:, None]
    # The trend flattens where the data end.
    assert np.mean(np.abs(2 - beyond) < 1.96 * model(beyond).stddev()) > 0.8
    between, on_data = (np.sqrt(model(t).epistemic_variance()) for t in (0 * x[:1], x))
    assert between.mean() > 3 * on_data.mean()


@pytest.mark.parametrize("validated", [True, False])
def test_the_normal_credits_a_small_network_that_beats_the_gp(validated):
    x = _inputs(3000, 0, 4)
    plain = _linear(np.ones((4, 1)))
    plain.layers[0].activation = lambda t: keras.ops.sin(4 * t)
    y = support.array(plain(x)) + 0.02 * _RNG(1).normal(size=(3000, 1))
    validation = (x[600:800], y[600:800]) if validated else None
    dist = _calibrated(plain, (x[:600], y[:600]), validation, num_points=8)(x[800:])
    assert (
        np.median(dist.stddev()) < 0.1 * y.std()
        and np.mean(np.abs(y[800:] - dist) < 2 * dist.stddev()) > 0.9
    )
