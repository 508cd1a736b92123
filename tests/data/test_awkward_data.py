"""Awkward data gives finite, positive error bars, or a clear error with the model unchanged."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

from keras_nnip import calibrate, joint, predict, report, update
from keras_nnip._core.rows import Rows
from keras_nnip._core.sample import SAMPLE_SIZE, Sampler
from tests import support

X, Y = support.table()
AWKWARD = {
    "constant column": lambda x, y: (x * [1, 0, 1] + [0, 0.1, 0], y),
    "all columns constant": lambda x, y: (0 * x + 3, y),
    "duplicate column": lambda x, y: (x[:, [0, 0, 1]], y),
    "one row repeated": lambda x, y: (x[50 * [0]], y[50 * [0]]),
    "three inputs repeated": lambda x, y: (x[np.arange(len(x)) % 3], y),
    "constant target": lambda x, y: (x, 0 * y + 5),
    "zero target": lambda x, y: (x, 0 * y),
    "noiseless target": lambda x, y: (x, x[:, 0]),
    "an outlier": lambda x, y: (x, np.r_[1e6, y[1:]]),
    "fewer rows than points": lambda x, y: (x[:5], y[:5]),
    "one row": lambda x, y: (x[:1], y[:1]),
    "huge inputs": lambda x, y: (x * 1e6, y),
    "tiny inputs": lambda x, y: (x * 1e-6, y),
    "unlike columns": lambda x, y: (x * [1e6, 1, 1e-6], y * 1e6),
    "tiny targets": lambda x, y: (x, y * 1e-6),
    "integers": lambda x, y: ((5 * x).astype("int64"), (5 * y).astype("int32")),
    "float64": lambda x, y: (x.astype("float64"), y.astype("float64")),
}


@pytest.fixture(scope="module")
def model():
    """With a dead unit and a duplicate one."""
    model = support.compiled()
    kernel, bias = model.layers[0].get_weights()
    kernel[:, 0], kernel[:, 1] = 0, kernel[:, 2]
    model.layers[0].set_weights([kernel, bias])
    return model


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("case", AWKWARD)
def test_error_bars_are_finite_and_positive(model, case, seed):
    x, y = AWKWARD[case](*support.table(97, seed=seed))
    calibrate(model, x, y, batch_size=96, validation_data=(x[:3], y[:3]) if seed else None)
    for query in (x, X, X + 1e6):
        support.assert_usable(model(query))


@pytest.mark.parametrize("method", ["full", "units", "weights"])
@pytest.mark.filterwarnings("ignore:The ")
def test_a_layer_of_dead_units(method):
    model = support.compiled(method=method)
    model.layers[0].set_weights([np.zeros((3, 16)), np.zeros(16)])
    calibrate(model, X, Y)
    support.assert_usable(model(X))


def test_few_rows_are_flagged(model):
    assert "too few" in str(calibrate(model, X[:5], Y[:5]))


def test_the_error_bar_keeps_growing_far_away(model):
    calibrate(model, X, Y)
    sds = support.sd(model, np.outer([1e2, 1e4, 1e6], [1, 1, 1]))[:, 0]
    assert np.all(sds[1:] > 50 * sds[:-1])


def test_sorted_rows_give_what_shuffled_rows_give(model):
    x, y = support.table(3 * SAMPLE_SIZE)
    calibrate(model, x, y)
    expected, order = support.sd(model, X), np.argsort(x[:, 0])
    calibrate(model, x[order], y[order], batch_size=1000)
    np.testing.assert_allclose(support.sd(model, X), expected, rtol=1e-3)
    assert model.layers[-1]._state.blocks()["statistics"].rows == len(x)


def test_the_sample_stays_bounded_and_spans_the_stream():
    def rows(start):
        values = tf.range(start, start + 3000, dtype=tf.float32)[:, None]
        return Rows(
            *4 * [values], tf.ones_like(values), tf.bitcast(tf.fingerprint(values), tf.int64)
        )

    sampler = Sampler.start(rows(0))
    for start in range(3000, 60_000, 3000):
        sampler = sampler.plus(rows(start))
    sample = sampler.sample()
    assert (sample.rows.size, sample.seen) == (SAMPLE_SIZE, 60_000)
    np.testing.assert_allclose(np.histogram(sample.rows.inputs, 4)[0], SAMPLE_SIZE / 4, rtol=0.1)


def test_empty_batches(model):
    calibrate(model, iter([(X[:0], Y[:0]), (X, Y), (X[:0], Y[:0])]))
    assert report(model).rows == 200
    assert model(X[:0]).stddev().shape == predict(model, X[:0]).stddev().shape == (0, 1)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_bad_query_row_spoils_itself_alone(model, bad):
    calibrate(model, X, Y)
    query = X.copy()
    query[7, 1] = bad
    found = predict(model, query).stddev().numpy()
    assert not np.isfinite(found[7])
    np.testing.assert_array_equal(np.delete(found, 7), np.delete(predict(model, X).stddev(), 7))


def _with(array, value):
    return np.concatenate([array[:-1], np.full_like(array[:1], value)])


def _interrupted():
    yield X, Y
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": X[:0], "y": Y[:0]}, "no training rows"),
        ({"sample_weight": 0 * Y}, "no training rows"),
        ({"sample_weight": Y}, "negative"),
        ({"x": _with(X, np.nan)}, "NaN or infinity in the input"),
        ({"y": _with(Y, np.inf)}, "infinity in the target"),
        ({"validation_data": (X, Y * np.nan)}, "no validation rows.*NaN targets"),
        ({"y": X}, "3 values a row, but the head has 1"),
        ({"y": X[:, None]}, "does not fit the model's output"),
        ({"y": None}, "needs targets"),
        ({"x": None}, "Pass the training rows"),
        ({"x": X.tolist()}, "np.asarray"),
        ({"x": X[0], "y": Y[:1]}, "that of one row"),
        ({"x": pd.DataFrame(X).iloc[0], "y": Y[:1]}, "that of one row"),
    ],
)
def test_bad_data_is_refused_and_changes_nothing(model, arguments, message):
    before = model.get_weights()
    with pytest.raises((ValueError, TypeError), match=message):
        calibrate(model, **{"x": X, "y": Y, **arguments})
    support.assert_same_weights(model, before)


def test_column_names_too_long_to_keep_are_hashed_or_refused(model):
    names = [np.random.default_rng(i).bytes(6000).hex() for i in range(X.shape[1])]
    assert calibrate(model, pd.DataFrame(X, columns=names), Y).rows == len(X)
    model = support.compiled()
    before = model.get_weights()
    with pytest.raises(ValueError, match="long column names"):
        calibrate(model, pd.DataFrame(_with(X, 1e9), columns=names), Y)
    support.assert_same_weights(model, before)


def test_an_interrupt_changes_nothing_even_while_the_weights_are_written(model, monkeypatch):
    calibrate(model, X, Y)
    variable_type = type(model.weights[0])
    before, assign, calls = model.get_weights(), variable_type.assign, iter(range(1000))
    with pytest.raises(KeyboardInterrupt):
        update(model, _interrupted())

    def failing(variable, value):
        if next(calls) == 1:
            raise KeyboardInterrupt
        return assign(variable, value)

    monkeypatch.setattr(variable_type, "assign", failing)
    with pytest.raises(KeyboardInterrupt):
        calibrate(model, X[:100], Y[:100])
    support.assert_same_weights(model, before)


def test_several_threads_predict_at_once():
    model = support.calibrated_copy()
    jobs = [(call, X[:n]) for n in range(20, 28) for call in (model, lambda x: predict(model, x))]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda job: job[0](job[1]).stddev(), jobs))
    for sd in found:
        np.testing.assert_allclose(sd, support.sd(model, X)[: len(sd)], rtol=1e-3)


def test_too_large_a_joint_is_refused_at_once(model):
    calibrate(model, X, Y)
    with pytest.raises(ValueError, match=r"100,000 rows would need [\d,.]+ GB"):
        joint(model, np.zeros((100_000, 3)))
