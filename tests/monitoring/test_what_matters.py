"""`audit` names the changes that matter, and no others, and knows what error to expect."""

import keras
import numpy as np
import pandas as pd
import pytest
from keras import layers
from scipy import stats

from keras_nnip import attach, audit, calibrate
from keras_nnip._core import two_sample
from tests import support

CODES = 300


def test_the_test_of_a_mix_is_pearsons_and_keeps_its_level_on_sparse_counts():
    rng = np.random.default_rng(0)
    old, new = rng.multinomial(4000, np.ones(20) / 20), rng.multinomial(3000, np.ones(20) / 20)
    found = two_sample.mix_test(old / 4000, new / 3000, 4000, 3000)[0]
    assert found == pytest.approx(stats.chi2_contingency([old, new]).pvalue, abs=0.07)
    for shares in (np.ones(2000), 1 / np.arange(1, 2001)):
        for n in (60, 1500):
            old, new = (
                rng.multinomial(size, shares / shares.sum(), 400) / size for size in (2000, n)
            )
            p_values = [
                two_sample.mix_test(*pair, 2000, n)[0] for pair in zip(old, new, strict=True)
            ]
            assert np.mean(np.array(p_values) < 0.05) < 0.075


@pytest.mark.parametrize("encoding", ["int", "one_hot"])
def test_half_of_many_categories_vanishing_is_named(encoding):
    rng, inputs = (
        np.random.default_rng(0),
        {
            "size": keras.Input((4,), name="size"),
            "zip": keras.Input((1,), dtype="int64", name="zip"),
        },
    )

    def draw(rows, codes=CODES):
        return {"size": rng.normal(size=(rows, 4)), "zip": rng.choice(codes, (rows, 1))}

    encoded = layers.IntegerLookup(vocabulary=list(range(CODES)), output_mode=encoding)(
        inputs["zip"]
    )
    encoded = layers.Embedding(CODES + 1, 2)(encoded) if encoding == "int" else encoded
    joined = layers.Concatenate()([inputs["size"], layers.Flatten()(encoded)])
    model = attach(
        keras.Model(inputs, layers.Dense(2, "softmax")(layers.Dense(4, "relu")(joined))),
        num_points=8,
    )
    calibrate(model, draw(3000))
    assert not any(audit(model, draw(rows)).warnings for rows in (60, 600, 3000))
    result = audit(model, draw(600, rng.permutation(CODES)[: CODES // 2]))
    assert result.columns == ("zip",) and result.drift_p_value < 1e-6
    assert "of the training rows do not occur" in result.warnings[0] and "zip" in result.to_html()


@pytest.mark.parametrize("continuous", [True, False])
def test_rounding_is_no_drift_but_a_step_is(continuous):
    rng = np.random.default_rng(0)

    def draw(rows):
        columns = {
            "size": rng.normal(size=rows) if continuous else rng.choice([-1.1, 0.3, 0.9], rows),
            "dose": rng.choice([0.1, 0.2, 0.3, 0.7], rows),
            "year": rng.integers(2000, 2020, rows) if continuous else 2024,
            "rate": 0.3,
        }
        return pd.DataFrame(columns).astype(float)

    scaling = layers.Normalization(mean=[0, 0, 2010, 0], variance=[1, 1, 100, 1])
    model = keras.Sequential([keras.Input((4,)), scaling, layers.Dense(8, "relu"), support.head(1)])
    x, new = draw(1500), draw(1000)
    calibrate(model, x, np.asarray(model(x))[:, 0] + rng.normal(0, 0.1, 1500))
    slightly = [
        new.astype("float16").astype(float),
        new.assign(dose=new.dose * 1.0001, rate=0.29997),
    ]
    assert [audit(model, batch).warnings for batch in slightly] == [(), ()]
    assert not audit(model, new * 1.0001).columns
    assert audit(model, new.assign(dose=new.dose.replace(0.1, 0.2))).columns == ("dose",)
    assert audit(model, new.assign(year=new.year + (5 if continuous else 1))).columns == ("year",)


def test_the_expected_error_follows_the_noise_of_shifted_inputs():
    def draw(rows, seed, shift=0.0):
        rng = np.random.default_rng(seed)
        x = (rng.normal(size=(rows, 2)) * (0.5 if shift else 1) + shift).astype("float32")
        return x, x[:, 0] + np.exp(0.6 * x[:, 1]) * rng.normal(size=rows)

    network = keras.Sequential([keras.Input((2,)), layers.Dense(1)])
    network.set_weights([np.eye(2, 1), np.zeros(1)])
    model, (x, y) = attach(network, num_points=16), draw(800, 1)
    x[0] = 25  # a far row, of which the head expects a huge error
    calibrate(model, *draw(3000, 0), validation_data=(x, np.r_[25, y[1:]]))
    for shift in (-1, 1):
        x, y = draw(4000, 2, shift)
        errors, result = np.abs(y - x[:, 0]), audit(model, x, y)
        assert result.observed == pytest.approx(
            {"rmse": np.mean(errors**2) ** 0.5, "mae": errors.mean()}
        )
        assert (
            result.expected == audit(model, x).expected == pytest.approx(result.observed, rel=0.15)
        )
