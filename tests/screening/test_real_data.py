"""Data as users really have it: wild values, copies, streams, other units and wrong targets."""

import itertools
import warnings

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from keras import layers
from scipy import sparse

from keras_nnip import (
    UncertaintyCallback,
    UncertaintyWarning,
    attach,
    calibrate,
    conformalize,
    predict,
    report,
    update,
)
from keras_nnip._core.rows import Rows
from keras_nnip._data.streams import Spool
from keras_nnip._screening.outliers import Limits
from tests import support

pytestmark = pytest.mark.slow


def _table(rows, seed=0, noise=0.2):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, 6)).astype("float32")
    return x, (np.abs(x[:, 0]) + x[:, 1] + noise * rng.normal(size=rows)).astype("float32")


def _network(scale=1.0, columns=6):
    """`_table`'s true function, for columns that have been multiplied by `scale`."""
    plain = support.mlp(layers.Dense(1), columns=columns, width=8)
    first = np.random.default_rng(0).normal(size=(columns, 8)) / 5
    first[:, :4] = np.eye(columns)[:, [0, 0, 1, 1]] * [1, -1, 1, -1]
    last = np.c_[[1, 1, 1, -1, 0, 0, 0, 0]]
    plain.set_weights([first / np.reshape(scale, (-1, 1)), np.zeros(8), last, np.zeros(1)])
    return attach(plain, num_points=48)


(X, Y), VALID, (NEW, NEW_Y) = _table(500), _table(200, 1), _table(1000, 2)


@pytest.fixture(scope="module")
def model():
    return _network()


def _sd(model, x=NEW):
    return np.median(model(x).stddev())


def _flagged(model, x=NEW):
    return np.mean(model(x).novelty() > report(model).usual_novelty)


def _spoilt(array, value, share):
    array = array.copy()
    array.reshape(len(array), -1)[: max(1, int(share * len(array))), 0] = value
    return array


@pytest.mark.parametrize(("value", "share"), [(1e6, 0), (-999, 0.03), (20, 0.03)])
def test_wild_values_are_set_aside_wherever_they_come_in(model, value, share):
    assert calibrate(model, X, Y, validation_data=VALID).warnings == ()
    clean, count = _sd(model), max(1, int(share * 500))
    more_x, more_y = _table(500, 3)
    for place, use in [
        ("the target", lambda: update(model, more_x, _spoilt(more_y, value, share))),
        ("input column 0", lambda: update(model, _spoilt(more_x, value, share), more_y)),
        ("the target", lambda: calibrate(model, X, _spoilt(Y, value, share))),
        ("input column 0", lambda: calibrate(model, _spoilt(X, value, share), Y)),
        (
            "the target",
            lambda: calibrate(model, X, Y, validation_data=(more_x, _spoilt(more_y, value, share))),
        ),
    ]:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            use()
        said = " ".join(str(warning.message) for warning in caught)
        assert f"rows: {count} in {place}." in said
        assert _sd(model) < 1.2 * clean and _flagged(model, NEW + 8 * np.eye(6)[0]) > 0.95
    assert "Set aside" in str(report(model))


def test_a_wild_row_alone_in_an_update_or_outside_the_sample(model):
    x, y = _table(9000, 4)
    with pytest.warns(UncertaintyWarning, match="9 in the target"):
        assert calibrate(model, x, _spoilt(y, 1e6, 0.001)).rows == 8991
    before = model.get_weights()
    for row in [(X[:1], [1e6]), (X[:1], [15.0]), (_spoilt(X[:1], 1e6, 0), Y[:1])]:
        with pytest.warns(UncertaintyWarning, match="Set aside 1 "):
            update(model, *row)
    support.assert_same_weights(model, before)
    # Far from the data, as large a target is news.
    update(model, 9 * np.eye(1, 6), [15.0])
    assert report(model).rows == 8992
    # Several rows that agree are no slip, and contradict the head.
    with pytest.raises(ValueError, match="At familiar inputs"):
        update(model, X[:3], 3 * [15.0])
    assert report(model).rows == 8992


@pytest.mark.parametrize("seed", range(20))
def test_heavy_tails_and_many_zeros_are_not_wild(seed):
    rng = np.random.default_rng(seed)
    rare, tails = rng.random(2000) < 0.03, rng.lognormal(0, 1.5, 2000)
    columns = np.c_[
        tails, rng.standard_t(2, 2000), rare, rare * (500 + 100 * tails), rng.poisson(0.2, 2000)
    ]
    rows = Rows(columns, None, 0 * columns + columns.mean(0), columns, None, None)
    assert not any(map(np.any, Limits.of(rows, 0, True).wild(rows)))


@pytest.mark.parametrize("kind", ["repeat", "generator"])
def test_the_callback_covers_all_that_fit_went_through_and_counts_it_once(kind):
    y = Y + np.r_[np.zeros(100), np.random.default_rng(5).normal(size=400)].astype("float32")
    batches = [(X[i : i + 50], y[i : i + 50]) for i in range(0, 500, 50)]
    endless = tf.data.Dataset.from_tensor_slices((X, y)).batch(50).repeat()
    model = _network()
    model.compile(keras.optimizers.SGD(0.0), "mse")
    data = endless if kind == "repeat" else (batch for batch in itertools.cycle(batches))
    model.fit(
        data,
        steps_per_epoch=2,
        epochs=15,
        shuffle=False,
        verbose=0,
        callbacks=[UncertaintyCallback()],
    )
    found, rows = support.sd(model, NEW), report(model).rows
    calibrate(model, X, y)
    np.testing.assert_allclose(found, support.sd(model, NEW), rtol=1e-2)
    assert rows == 500


def test_a_long_stream_is_kept_as_a_bounded_and_even_sample():
    spool = Spool(epoch=3)
    for step in range(5000):
        spool.record(np.array([step]))
    np.testing.assert_allclose(np.histogram(list(spool), 4)[0], 2048 / 4, rtol=0.15)


def test_validation_rows_that_are_copies_are_left_out(model):
    rng = np.random.default_rng(0)
    often, jitter = rng.integers(500, size=2300), rng.normal(0, 0.02, (2300, 6))
    mixed = [np.r_[new, np.round(old[:150], 1)] for new, old in zip(VALID, (X, Y), strict=True)]
    large = _table(20_000, 6)
    for training, validation, least, most in [
        ((np.tile(X, (3, 1)), np.tile(Y, 3)), (X[:300], Y[:300]), 0, 0),
        (
            (X[often[:2000]] + jitter[:2000], Y[often[:2000]]),
            (X[often[2000:]] + jitter[2000:], Y[often[2000:]]),
            0,
            15,
        ),
        ((X, Y), mixed, 190, 205),
        (large, [np.r_[new, old[:300]] for new, old in zip(VALID, large, strict=True)], 200, 200),
    ]:
        with pytest.warns(UncertaintyWarning, match="validation rows are training rows"):
            summary = calibrate(model, *training, validation_data=validation)
        assert least <= summary.validation_rows <= most


def test_a_grid_of_training_rows_leaks_nothing():
    model, rng = support.mlp(support.head(), columns=1), np.random.default_rng(0)
    grid, fresh = np.linspace(-3, 3, 200)[:, None], rng.uniform(-3, 3, (100, 1))
    summary = calibrate(model, grid, np.sin(grid), validation_data=(fresh, np.sin(fresh)))
    assert summary.validation_rows == 100


def test_a_small_segment_is_data_and_sentinels_in_every_column_are_not(model):
    x = X.copy()
    x[:20, 5] += 25
    assert calibrate(model, x, Y).set_aside == ()
    x, held_out = (
        np.where(np.random.default_rng(0).random(a.shape) < 0.03, -999, a) for a in (X, VALID[0])
    )
    with pytest.warns(UncertaintyWarning, match="Set aside"):
        calibrate(model, x, Y, validation_data=(held_out, VALID[1]))
    assert _flagged(model, NEW + 8 * np.eye(6)[0]) > 0.95


def test_honest_repeats_stay(model):
    index = np.random.default_rng(0).permutation(np.r_[np.arange(500), np.arange(70)])
    x, y = X[index], Y[index]
    summary = calibrate(model, x[:450], y[:450], validation_data=(x[450:], y[450:]))
    assert (summary.validation_rows, summary.warnings) == (120, ())


def test_usual_novelty_flags_few_ordinary_rows(model):
    jittered = np.tile(X[:100], (5, 1)) + np.random.default_rng(0).normal(0, 0.05, (500, 6))
    assert "near-copies" in str(calibrate(model, jittered, np.tile(Y[:100], 5)))
    assert _flagged(model) < 0.2 and _sd(model) > 0.18
    for start in range(0, 15, 5):
        calibrate(model, X, Y, validation_data=[part[start : start + 5] for part in VALID])
        assert _flagged(model) < 0.1
    before = calibrate(model, X[:100], Y[:100]).usual_novelty
    update(model, *_table(2000, 3))
    assert report(model).usual_novelty < 0.9 * before and 0.02 < _flagged(model) < 0.1


@pytest.mark.parametrize("columns", [8, 140])
def test_a_columns_unit_changes_nothing(columns):
    def rows(x, moved=1):
        rest = np.random.default_rng(len(x)).normal(size=(len(x), columns - 8))
        return np.c_[x, np.full((len(x), 2), [0.001 * moved, 0.1 * (moved - 1)]), rest]

    scales, found = 10.0 ** np.random.default_rng(0).integers(-4, 5, columns), []
    for scale in (1.0, scales):
        model = _network(scale, columns)
        # Keys follow the values, and the rows' order in the sample follows the keys.
        calibrate(
            model, rows(X[:48]) * scale, Y[:48], validation_data=(rows(VALID[0]) * scale, VALID[1])
        )
        found.append([_sd(model, rows(NEW, moved) * scale) for moved in (1, 10)])
    np.testing.assert_allclose(*found, rtol=0.1)
    assert columns > 128 or _flagged(model, rows(NEW, 10) * scale) > 0.99


def test_a_constant_that_is_0_but_for_rounding_counts_as_0():
    model, found = _network(columns=7), []
    for constant in (0, 1e-17):
        calibrate(model, np.c_[X[:48], np.full(48, constant)], Y[:48])
        found.append(_sd(model, np.c_[NEW, np.ones(1000)]))
    np.testing.assert_allclose(*found, rtol=0.3)


@pytest.mark.parametrize(
    "target",
    [
        np.exp(Y + 3),
        Y - 0.5,
        10 * (Y - Y.mean()) + Y.mean(),
        np.random.default_rng(0).poisson(np.exp(np.abs(X[:, 0]) + X[:, 1])),
    ],
    ids=["logarithm", "quantile", "standardised", "log rate"],
)
def test_targets_that_are_not_what_the_network_predicts(model, target):
    with pytest.warns(UncertaintyWarning, match="not seem to be what.*log rate; a quantile"):
        assert "not seem to be" in str(calibrate(model, X, target))


def test_a_network_that_is_random_at_prediction_time():
    class AlwaysOn(layers.Dropout):
        def call(self, inputs):
            return super().call(inputs, training=True)

    with pytest.warns(UncertaintyWarning, match="random at prediction time"):
        calibrate(support.mlp(AlwaysOn(0.3), support.head(), columns=6), X, Y)


def test_lists_sparse_batches_and_steps(model):
    calibrate(model, X, Y)
    expected = support.sd(model, X)
    for data in [(X, Y.tolist()), (iter([(sparse.csr_matrix(X), Y)]),)]:
        calibrate(model, *data)
        np.testing.assert_allclose(support.sd(model, X), expected, rtol=1e-3)
    for data in (X, tf.data.Dataset.from_tensor_slices(X).batch(32)):
        assert len(predict(model, data, steps=2)) == 64
    with pytest.raises(ValueError, match="`y` must have an entry for each of x's 500 rows"):
        calibrate(model, X, [1.0, 2.0])
    with pytest.raises(ValueError, match="no rows"):
        predict(model, [])


@support.about_tensorflow
def test_a_list_of_strings():
    words = layers.StringLookup(vocabulary=["a", "b"], output_mode="one_hot")
    model = attach(
        keras.Sequential([keras.Input((), dtype="string"), words, layers.Dense(1, "sigmoid")]),
        num_points=4,
    )
    calibrate(model, ["a", "b"] * 30)
    np.testing.assert_array_equal(
        *(predict(model, form(["a", "c"])).probs() for form in (pd.Series, np.asarray))
    )


def test_a_frame_with_its_columns_in_another_order(model):
    frame = pd.DataFrame(X, columns=list("abcdef"))
    calibrate(model, frame, Y)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UncertaintyWarning)
        ends = [predict(model, frame[list(order)]).interval() for order in ("abcdef", "bacdef")]
    np.testing.assert_array_equal(*ends)
    with pytest.warns(UncertaintyWarning, match="1 in input column 'a'"):
        calibrate(model, frame.assign(a=_spoilt(X[:, 0], 1e6, 0)), Y)


def test_slips_with_a_frame_are_named(model):
    frame = pd.DataFrame(X, columns=list("abcdef"))
    calibrate(model, frame, Y)
    for x, y, words in [
        (frame.assign(price=Y), Y, r"lacked the frame's columns \['price'\]"),
        (frame.assign(c="north"), Y, r"\['c'\] hold text"),
        (frame, pd.Series(500 * ["high"]), "`y` holds strings"),
        (pd.Series(["a word", None]), Y[:2], "rows of x hold text"),
    ]:
        with pytest.raises((TypeError, ValueError), match=words):
            update(model, x, y)


def test_targets_of_another_width_are_refused_also_after_a_good_call(model):
    calibrate(model, X, Y)
    update(model, X, Y[:, None])
    with pytest.raises(ValueError, match="2 values a row, but the head has 1"):
        update(model, X, X[:, :2])


def test_conformalize_warns_of_other_units_and_interval_refuses_missing_groups(model):
    calibrate(model, X, Y)
    with pytest.warns(UncertaintyWarning, match="network's units"):
        conformalize(model, NEW, 10 * NEW_Y)
    with pytest.raises(ValueError, match="has no groups"):
        model(NEW).interval(groups=NEW_Y > 0)


def test_scalar_inputs_in_a_dict_and_frames_of_any_length():
    ids, one, many = np.arange(500) % 5, keras.Input((), dtype="int32"), keras.Input((None,))
    table, pooled = layers.Embedding(5, 3), layers.GlobalAveragePooling1D()
    model = keras.Model({"id": one}, support.head(1)(table(one)))
    assert calibrate(model, {"id": ids}, Y).rows == 500
    model = keras.Model(many, support.head(1)(pooled(table(many))))
    frame = pd.DataFrame(np.random.default_rng(0).integers(5, size=(500, 6)))
    calibrate(model, frame.iloc[:, :4], Y)
    for width in (3, 6):
        support.assert_usable(predict(model, frame.iloc[:, :width]))
