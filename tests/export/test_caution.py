"""Where another runtime cannot give the live model's answer, it gives a safer one or none."""

import keras
import numpy as np
import pytest
from keras import layers

from keras_nnip import attach, calibrate, conformalize, export
from keras_nnip._export import trial
from tests import support
from tests.export.runtimes import serve

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::keras_nnip.UncertaintyWarning")]

X, Y = support.table()


def test_litert_keeps_the_rows_that_tie_on_a_threshold(tmp_path):
    keras.utils.set_random_seed(1)
    rng = np.random.default_rng(1)
    x = (rng.random((5000, 2)) < 0.5).astype("float32")
    y = np.argmax(x @ [[1, -1, 0], [2, 0.5, 0]] + rng.gumbel(size=(5000, 3)), 1)
    body = [layers.Dense(16, "relu"), layers.Dense(3, "softmax")]
    network = keras.Sequential([keras.Input((2,), name="x"), *body])
    network.compile(keras.optimizers.Adam(0.01), "sparse_categorical_crossentropy")
    network.fit(x[:1500], y[:1500], batch_size=128, epochs=8, verbose=0)
    model = attach(network)
    calibrate(model, x[:1500], y[:1500], validation_data=(x[1500:2000], y[1500:2000]))
    conformalize(model, x[2000:], y[2000:])
    export(model, tmp_path / "m", "litert", levels=[0.5, 0.7])
    served, dist = serve("litert", tmp_path / "m", x=x[:50]), model(x[:50])
    for level in (50, 70):
        np.testing.assert_array_equal(served[f"set_{level}"], dist.prediction_set(level / 100))
    assert (served["p_value"] >= dist.p_value().numpy()).all()


@pytest.mark.parametrize("kind", ["litert", "onnx"])
def test_rows_that_are_not_finite_and_open_ends(kind, tmp_path):
    inputs = keras.Input((3,), name="x")
    pooled = layers.GlobalMaxPool1D()(layers.Conv1D(4, 1, activation="relu")(inputs[..., None]))
    heads = support.head(1, name="price"), support.head(3, likelihood="categorical", name="kind")
    model, targets = keras.Model(inputs, [head(pooled) for head in heads]), [Y, X.argmax(1)]
    calibrate(model, X[:100], [y[:100] for y in targets])
    conformalize(model, X[100:], [y[100:] for y in targets])
    export(model, tmp_path / "m", kind, levels=[0.5, 0.999], errors=[0.9])
    x = X[:4].copy()
    x[1:, 1] = np.nan, np.inf, -np.inf
    served = serve(kind, tmp_path / "m", x=x)
    assert served["kind_set_50"][1:].all() and not served["kind_accept_90"][1:].any()
    assert not served["price_p_value"][1:].any()
    for name in ("price_mean", "price_stddev", "price_lower_50", "price_upper_50"):
        assert np.isnan(served[name]).ravel().tolist() == [False, True, True, True]
    assert (served["price_lower_99_9"][0], served["price_upper_99_9"][0]) == (-np.inf, np.inf)


@pytest.mark.parametrize("kind", ["litert", "onnx"])
def test_a_network_that_fills_in_nan_still_answers(kind, tmp_path):
    inputs = keras.Input((3,), name="x")
    filled = keras.ops.where(keras.ops.isnan(inputs), 0.0, inputs)
    model = keras.Model(inputs, support.head(1)(layers.Dense(8, "relu")(filled)))
    x = np.where(X > 1, np.nan, X)
    calibrate(model, x, Y)
    export(model, tmp_path / "m", kind)
    served = serve(kind, tmp_path / "m", x=x)
    np.testing.assert_allclose(served["stddev"], support.sd(model, x), rtol=1e-2)


def test_narrow_error_bars_in_litert_are_refused(tmp_path, monkeypatch):
    run = trial._run

    def narrowed(*arguments):
        found = run(*arguments)
        return found | {"upper_90": found["predictive_mean"]}

    monkeypatch.setattr(trial, "_run", narrowed)
    model = support.mlp(layers.Dense(1, bias_initializer=keras.initializers.Constant(1e3)))
    calibrate(model := attach(model, num_points=8), X, Y + 1e3)
    with pytest.raises(ValueError, match="upper_90 came out too narrow"):
        export(model, tmp_path / "m", "litert", levels=[0.9])
    assert not list(tmp_path.iterdir())
