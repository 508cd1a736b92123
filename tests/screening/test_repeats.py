"""Tables whose rows repeat by nature, and streams that go round again."""

import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from keras_nnip import UncertaintyCallback, UncertaintyWarning, attach, calibrate, report
from keras_nnip._core import sample as sampling
from keras_nnip._core.rows import Rows
from keras_nnip._data import streams
from keras_nnip._data.rounds import Rounds
from keras_nnip._gp.known_inputs import KnownInputs
from tests import support

pytestmark = pytest.mark.slow


def _rows(kinds):
    values = tf.constant(np.c_[kinds], tf.float32)
    return Rows(*4 * [values], tf.ones_like(values), tf.bitcast(tf.fingerprint(values), tf.int64))


def _sample(kinds, chunks):
    first, *rest = map(_rows, np.array_split(kinds, chunks))
    sampler = sampling.Sampler.start(first)
    for rows in rest:
        sampler = sampler.plus(rows)
    return sampler


@pytest.mark.parametrize("seed", range(3))
def test_the_sample_is_in_proportion_whatever_the_order(seed):
    rng = np.random.default_rng(seed)
    kinds = rng.zipf(1.2, 60_000) % 10**6
    one, other = _sample(kinds, 7).sample(), _sample(np.sort(kinds), 20).sample()
    np.testing.assert_array_equal(one.rows.key, other.rows.key)
    for kind in (1, 2, 10):
        assert np.sum(one.rows.inputs == kind) == pytest.approx(
            np.sum(kinds == kind) * one.share, abs=3 + 100 / kind
        )
    assert one.distinct == len(np.unique(kinds))
    fresh = np.isin(rng.zipf(1.2, 60_000) % 10**6, kinds).mean()
    assert one.repeat_rate() == pytest.approx(fresh, abs=0.01)


def test_the_tally_stays_bounded_and_keeps_the_common_rows(monkeypatch):
    monkeypatch.setattr(sampling, "_TALLY_SIZE", 8000)
    kinds = np.arange(1, 200_001) * (np.arange(200_000) % 10 > 0)
    sampler = _sample(kinds, 50)
    assert len(sampler.tally.key) <= 16_000
    assert np.mean(sampler.sample().rows.inputs == 0) == pytest.approx(0.1, abs=0.01)
    assert sampler.sample().distinct == pytest.approx(180_000, rel=0.05)


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("passes", [1, 1.4, 2, 3.7])
def test_one_pass_is_found_in_a_table_with_repeats(passes, shuffled):
    rng, rounds = np.random.default_rng(0), Rounds()
    table = rng.zipf(1.5, 2000)
    stream = np.concatenate([rng.permutation(table) if shuffled else table for _ in range(4)])
    for batch in np.array_split(stream[: int(2000 * passes)], 37):
        rounds.add((batch, None))
    allowed = 50 if shuffled and passes < 2 else 0
    assert rounds.length() == (None if passes == 1 else pytest.approx(2000, abs=allowed))


@pytest.mark.parametrize("seed", range(5))
def test_fresh_draws_and_echoed_batches_are_not_taken_for_passes(seed):
    rng = np.random.default_rng(seed)
    echoed = np.repeat(rng.normal(size=(50, 32)), 2, 0).ravel()[:-32]
    for stream in (rng.integers(40, size=5000), rng.zipf(2, 5000), echoed):
        rounds = Rounds()
        rounds.add(stream)
        assert rounds.length() is None


def _categories(rows, seed):
    rng = np.random.default_rng(seed)
    codes = [
        rng.choice(k, rows, p=np.arange(1, k + 1) / np.arange(1, k + 1).sum()) for k in (3, 4, 6)
    ]
    x = np.hstack([np.eye(c.max() + 1, dtype="float32")[c] for c in codes])
    return x, x @ np.random.default_rng(0).normal(0, 0.3, (13, 1)), rng


def _linear(activation, bias):
    plain = keras.Sequential([keras.Input((13,)), layers.Dense(1, activation)])
    plain.set_weights([np.random.default_rng(0).normal(0, 0.3, (13, 1)), np.array([bias])])
    return plain


@pytest.mark.parametrize("validated", [True, False])
@pytest.mark.parametrize(
    ("likelihood", "activation", "bias", "draw"),
    [
        ("poisson", "exponential", -1.0, lambda rng, mean: rng.poisson(mean)),
        ("bernoulli", "sigmoid", -2.0, lambda rng, mean: rng.random(mean.shape) < mean),
        ("gaussian", None, 0.0, lambda rng, mean: np.round(mean + rng.normal(size=mean.shape))),
    ],
)
def test_a_table_of_categories_keeps_its_mean_and_its_validation_rows(
    likelihood, activation, bias, draw, validated
):
    plain, (x, _, rng) = _linear(activation, bias), _categories(14_000, 1)
    mean = plain(x).numpy()
    y = draw(rng, mean).astype("float32")
    model = attach(plain, likelihood=likelihood, num_points=16)
    validation = (x[12_000:], y[12_000:]) if validated else None
    summary = calibrate(model, x[:12_000], y[:12_000], validation_data=validation)
    assert (summary.rows, summary.validation_rows, summary.warnings) == (
        12_000,
        2000 * validated,
        (),
    )
    assert abs(np.mean(model(x).predictive().mean() - mean)) < 0.04 * y.std()


@pytest.mark.parametrize("seed", range(3))
def test_rare_counts_keep_the_mean_of_all_the_rows_not_of_the_sample(seed):
    plain, (x, _, rng) = _linear("exponential", -3.0), _categories(20_000, seed)
    y, model = rng.poisson(plain(x)), attach(plain, likelihood="poisson", num_points=16)
    calibrate(model, x, y)
    assert np.mean(model(x).predictive().mean()) == pytest.approx(y.mean(), rel=0.04)


def test_common_inputs_are_narrow_and_oversampling_does_not_narrow_new_ones():
    (x, y), (new, new_y) = support.table(150, noise=0.5), support.table(2000, noise=0.5, seed=1)
    drawn = np.random.default_rng(0).integers(150, size=1200)
    training, validation = drawn[:1000], drawn[1000:]
    model = attach(support.trained(x[training], y[training], steps=1500))
    summary = calibrate(
        model, x[training], y[training], validation_data=(x[validation], y[validation])
    )
    assert summary.validation_rows == 200
    (low, high) = map(np.ravel, model(new).interval(0.9))
    seen = np.ptp(model(x).interval(0.9), axis=0)
    assert np.mean((low <= new_y) & (new_y <= high)) > 0.8
    assert np.mean(np.abs(new_y[:, None] - model(new).mean()) < 1.645 * model(new).stddev()) > 0.8
    assert np.median(seen) < np.median(high - low) / 2


def test_a_leak_into_a_table_with_repeats_leaves_as_many_as_are_natural():
    x, y = support.table(3000)
    drawn = np.random.default_rng(0).integers(3000, size=2000)
    validation = np.r_[drawn[1500:], drawn[:500]]
    with pytest.warns(UncertaintyWarning, match="validation rows are training rows"):
        summary = calibrate(
            support.compiled(),
            x[drawn[:1500]],
            y[drawn[:1500]],
            validation_data=(x[validation], y[validation]),
        )
    assert summary.validation_rows == pytest.approx(500, rel=0.15)


@pytest.mark.parametrize(
    ("kind", "steps"), [("data set", 7), ("generator", 4), ("long generator", 9)]
)
def test_a_stream_of_a_table_with_repeats_counts_as_one_pass(kind, steps, monkeypatch):
    drawn = np.random.default_rng(0).zipf(1.3, 600) % 400
    x, y = (part[drawn] for part in support.table(400))
    data = tf.data.Dataset.from_tensor_slices((x, y)).shuffle(600, seed=0).repeat().batch(32)
    if kind != "data set":
        data = (
            each for each in itertools.cycle(zip(np.split(x, 15), np.split(y, 15), strict=True))
        )
        monkeypatch.setattr(streams, "_MOST_BATCHES", 20 if kind == "long generator" else 2048)
    model = support.mlp(support.head())
    model.compile(keras.optimizers.SGD(0.0), "mse")
    model.fit(
        data,
        steps_per_epoch=steps,
        epochs=6,
        shuffle=False,
        verbose=0,
        callbacks=[UncertaintyCallback()],
    )
    found, rows = model(x + 0.1).interval(), report(model).rows
    calibrate(model, x, y)
    assert rows == 600
    np.testing.assert_allclose(found, model(x + 0.1).interval(), atol=5e-3)


def test_random_draws_from_a_table_count_each_row_once():
    (x, y), rng = support.table(), np.random.default_rng(0)
    batches = ((x[i], y[i]) for i in rng.integers(200, size=(100, 32)))
    assert calibrate(support.compiled(), batches, steps=100).rows == 200


@pytest.mark.parametrize("columns", [2, 30])
def test_known_inputs_are_recognised_in_float32_at_any_offset(columns):
    rng = np.random.default_rng(columns)
    x = rng.normal(size=(8000, columns)) * 10.0 ** rng.integers(-3, 4, columns)
    x = (x + 1000 * x.std(0)).astype("float32")
    known = KnownInputs.of(x[:4000].astype(float), 1)
    found = np.ravel(KnownInputs(*(tf.cast(part, tf.float32) for part in known))(tf.constant(x)))
    assert found[:4000].mean() > 0.995 and found[4000:].mean() < 0.002


@pytest.mark.parametrize("seed", range(3))
def test_a_shuffle_across_passes_counts_each_row_once(seed):
    data = tf.data.Dataset.from_tensor_slices(support.table(330)).repeat().shuffle(200, seed=seed)
    assert calibrate(support.compiled(), data.batch(32), steps=35).rows == 330
