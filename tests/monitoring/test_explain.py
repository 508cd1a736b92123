"""`explain` and its plot."""

import keras
import numpy as np
import pandas as pd
import pytest
from keras import layers
from matplotlib.figure import Figure

from keras_nnip import attach, audit, calibrate, explain, plots
from keras_nnip._sketch.pca import PCA
from tests import released, support
from tests.monitoring import monitored


def _assert_shares(shares, x):
    keras.tree.assert_same_structure(shares, x)
    leaves = keras.tree.flatten(shares)
    assert [leaf.shape for leaf in leaves] == [leaf.shape for leaf in keras.tree.flatten(x)]
    flat = np.hstack([np.reshape(np.asarray(leaf), (len(leaf), -1)) for leaf in leaves])
    assert (flat >= 0).all()
    np.testing.assert_allclose(flat.sum(1), 1, 1e-5)


def test_surprise_is_the_squared_residual_of_a_regression_on_the_other_columns():
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(300, 40)) @ rng.normal(size=(40, 40))
    usual = PCA.of(rows, 0)
    *along, rest = usual.variances
    covariance = usual.axes * (np.array(along) - rest) @ usual.axes.T + rest * np.eye(40)
    z, slopes = (
        (rows - usual.centre) * usual.scale,
        np.linalg.solve(covariance[1:, 1:], covariance[0, 1:]),
    )
    expected = (z[:, 0] - z[:, 1:] @ slopes) ** 2 / (covariance[0, 0] - covariance[0, 1:] @ slopes)
    np.testing.assert_allclose(usual.surprise(rows)[:, 0], expected, 1e-6)


@pytest.mark.parametrize("size", [6, 1e6, np.nan])
@pytest.mark.parametrize("column", ["age", "weight", "children"])  # the network reads only the age
def test_the_corrupted_column_comes_first(column, size):
    x = monitored.table(100, 1)[0].set_axis(range(5, 105))
    x[column] += size * x[column].std()
    shares = explain(monitored.table_model(), x)
    _assert_shares(shares, x)
    assert shares.index.equals(x.index) and np.mean(shares.idxmax(axis=1) == column) >= 0.95


def test_values_that_are_usual_only_apart_are_found_whatever_the_other_rows():
    x = monitored.table(20, 1)[0].assign(height=180.0, weight=58.0)
    shares = explain(monitored.table_model(), x)
    assert (shares.height + shares.weight).min() > 0.6
    np.testing.assert_allclose(explain(monitored.table_model(), x[:1]), shares[:1], atol=1e-5)
    streamed = explain(monitored.table_model(), iter([x[:7].to_numpy(), x[7:].to_numpy()]))
    np.testing.assert_allclose(streamed, shares, atol=1e-5)


@pytest.mark.parametrize("encoding", ["embedding", "one_hot"])
@support.about_tensorflow
def test_dicts_of_numbers_and_categories(encoding):
    model, x = monitored.dict_model(encoding), monitored.records(60, 1)[0]
    x["shop"] = np.ones(60, int)
    for key, value in [("city", np.full((60, 1), "Atlantis")), ("shop", np.full(60, 777))]:
        shares = explain(model, x | {key: value})
        _assert_shares(shares, x)
        assert np.mean(shares[key] > 0.5) >= 0.95
    assert np.mean(explain(model, x | {"size": x["size"] + [0, 8]})["size"][:, 1] > 0.5) >= 0.95


def test_a_patch_of_noise_gets_most_of_an_image_s_share():
    x = monitored.images(10, 1)
    x[:, 3:8, 10:15] += np.random.default_rng(0).normal(0, 3, (10, 5, 5, 1))
    shares = explain(monitored.image_model(), x)
    _assert_shares(shares, x)
    assert shares[:, 3:8, 10:15].sum((1, 2, 3)).min() > 0.5


def test_a_strange_token_is_found_by_substitution():
    tokens, number = keras.Input((6,), name="tokens"), keras.Input((1,), name="number")
    table = layers.Embedding(10, 4)
    joined = layers.Concatenate()([layers.GlobalAveragePooling1D()(table(tokens)), number])
    network = keras.Model([number, tokens], layers.Dense(1)(layers.Dense(8, "relu")(joined)))
    table.embeddings.assign(table.embeddings * np.r_[0, np.ones(8), 30][:, None])
    rng, model = np.random.default_rng(0), attach(network, num_points=16)
    x = [rng.integers(1, 9, (200, 6)), rng.normal(size=(200, 1))]
    calibrate(model, x[::-1], rng.normal(size=200))
    x[0][:, 4] = 9
    given = {"number": x[1], "tokens": x[0]}
    shares = explain(model, given)
    _assert_shares(shares, given)
    assert np.mean(shares["tokens"][:, 4] > 0.5) >= 0.95


def test_a_subclassed_model_keeps_its_columns():
    class Own(keras.Model):
        def __init__(self):
            super().__init__()
            self.head = support.head(hidden=layers.Dense(8, "relu"))

        def call(self, x):
            return self.head(x)

    model, (x, y) = Own(), support.table()
    model(x)
    calibrate(model, x, y)
    assert (explain(model, x[:20] + 9 * np.eye(3)[1]).argmax(1) == 1).all()
    assert audit(model, x + np.eye(3)[1]).columns == (1,)


def test_a_format_1_file_explains_too():
    model = keras.saving.load_model(released.FOLDER / "format_1" / "full.keras")
    x = 50 * np.eye(model.input_shape[1])
    assert (explain(model, x).argmax(1) == range(len(x))).all()


def test_the_plot_draws_the_shares():
    model, x = monitored.table_model(), monitored.table(5, 1)[0].assign(age=200.0)
    ax = plots.explanation(model, x, 2, top=3, ax=Figure().subplots())
    expected = explain(model, x).iloc[2].nlargest(3)
    assert [label.get_text() for label in ax.get_yticklabels()] == list(expected.index)
    assert not any(label.get_parse_math() for label in ax.get_yticklabels())
    np.testing.assert_allclose([bar.get_width() for bar in ax.patches], expected, atol=1e-5)
    model, x = monitored.image_model(), monitored.images(2, 1)
    ax = plots.explanation(model, x, ax=Figure().subplots())
    np.testing.assert_allclose(ax.images[1].get_array(), explain(model, x)[0, ..., 0], atol=1e-5)
    with pytest.raises(ValueError, match="`row`"):
        plots.explanation(model, x, 2)
    with pytest.raises(ValueError, match="no rows"):
        explain(monitored.table_model(), pd.DataFrame(np.zeros((0, 5))))
