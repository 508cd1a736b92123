"""No point that a file or a pickle holds is a training row, or leads back to one."""

import pickle

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from scipy.spatial.distance import cdist

from keras_nnip import attach, calibrate, update
from keras_nnip._core.blends import blends
from keras_nnip._core.rows import Rows, row_keys
from keras_nnip._novelty.score import directions_of
from keras_nnip.sklearn import Regressor
from tests import support
from tests.released.test_damaged_files import _head_group

pytestmark = pytest.mark.filterwarnings("ignore::keras_nnip.UncertaintyWarning")
X, Y = support.table(400, 6)
FAR = X[:3] + 6


def _arrays(model, folder):
    model.save_weights(folder / "m.weights.h5")
    with h5py.File(folder / "m.weights.h5") as file:
        return {name: array[()] for name, array in _head_group(file).items()}


def _stored_inputs(arrays):
    """Each set of points, taken back through the stored maps."""
    found = {"points": arrays["process.inducing.points"]}
    if "process.metric.axes" not in arrays:
        return found
    if "process.caution.landmarks" in arrays:
        found["landmarks"] = arrays["process.caution.landmarks"]
    if np.any(arrays.get("predictive.smoother.points", 0)):
        transform = arrays["predictive.smoother.transform"]
        found["smoother"] = arrays["predictive.smoother.points"] @ np.linalg.inv(transform)
    stretch, axes, scale, centre = (
        arrays[f"process.metric.{name}"] for name in ("stretch", "axes", "scale", "centre")
    )
    return {name: points / stretch @ axes.T / scale + centre for name, points in found.items()}


@pytest.mark.parametrize("rows", [2, 12, 300])
@pytest.mark.parametrize("kind", ["regression", "classifier", "nodes"])
def test_no_stored_point_is_a_row(kind, rows, tmp_path):
    last = layers.Dense(3, "softmax") if kind == "classifier" else layers.Dense(1)
    network = keras.Sequential([keras.Input((6,)), layers.Dense(8, "tanh"), last])
    model = attach(network, num_points=24, method="units" if kind == "nodes" else "full")
    y = X[:, :3].argmax(1) if kind == "classifier" else Y
    calibrate(model, X[:rows], y[:rows], validation_data=(X[300:380], y[300:380]))
    for new, targets in ((FAR[:1], y[:1]), (-FAR, y[:3]), (X[380:] * 3, y[380:])):
        update(model, new, targets)
    seen, arrays = np.r_[X, FAR, -FAR, X[380:] * 3].astype(float), _arrays(model, tmp_path)
    found = _stored_inputs(arrays) | {"centre": arrays["columns.summaries.centre"][None]}
    assert ("smoother" in found) == (rows == 300 and kind != "nodes")
    for name, points in found.items():
        assert cdist(points, seen).min() > 0.02, name
    if kind == "classifier" and rows == 300:
        block = model.layers[-1]._state.blocks()["novelty"]
        directions = directions_of(block.normalisers, tf.constant(seen), np.zeros((len(seen), 8)))
        for name in ("centres", "added"):
            centres = arrays[f"novelty.{name}.inputs"].T[arrays[f"novelty.{name}.counts"] > 0]
            assert cdist(centres, directions.inputs).min() > 0.02, name


def test_the_sums_at_a_far_rows_new_point_do_not_give_the_row_back(tmp_path):
    model = support.mlp(support.head(), columns=6)
    calibrate(model, X, Y)
    update(model, FAR[:1], Y[:1])
    blocks = model.layers[-1]._state.blocks()
    basis, embedded = (
        blocks["predictive"].smoother.in_use(),
        blocks["process"].features.embed(FAR[:1].astype(float)),
    )
    # No other row counts there, so this column is one row's features.
    column, own = blocks["gram"].numpy()[basis.places, basis.places[-1]], basis.design(embedded)[0]
    assert column[-1] > 0 and np.abs(column / column[-1] - own / own[-1]).max() > 1e-3


@pytest.mark.parametrize(
    ("x", "known"), [(X[:, :2], [1, 0]), (X, [1, 1]), (np.round(3 * X), [1, 0])]
)
def test_a_rare_input_is_filed_only_where_its_hash_cannot_be_searched(x, known):
    x = np.r_[np.repeat(x[:40], 5, 0), np.repeat(x[40:140], 2, 0)]
    model = support.mlp(support.head(), columns=x.shape[1])
    calibrate(model, x, Y)
    found = model.layers[-1]._state.blocks()["process"].known_inputs(x.astype(float))
    np.testing.assert_array_equal(np.ravel(found), np.repeat(known, 200))


def _network(X, y):
    model = support.mlp(layers.Dense(1), columns=6)
    model.compile("adam", "mse")
    return model


def test_a_pickled_estimator_holds_no_row(tmp_path):
    estimator = Regressor(_network, fit_kwargs={"verbose": 0}, head_kwargs={"num_points": 24})
    held = pickle.dumps(estimator.fit(X, Y))
    assert not [row for row in (*X, *X.astype(float)) if row[:2].tobytes() in held]
    arrays = _arrays(pickle.loads(held).model_, tmp_path)
    assert min(cdist(points, X).min() for points in _stored_inputs(arrays).values()) > 0.02


def _rows(x, y):
    x, y = tf.constant(x), tf.constant(y[:, None])
    return Rows(x, x, y, y, tf.ones_like(y), row_keys(x, y, True))


@pytest.mark.parametrize("seed", range(5))
def test_a_blend_is_repeatable_stays_within_reach_and_keeps_only_a_common_input(seed):
    x, y = support.table(60, 3, seed=seed)
    x[:5], x[5:9], x[9] = x[0], x[5], 50
    at, chosen = x.astype(float), np.arange(60)
    found = blends(_rows(x, y), at, chosen, "one", reach=1.0)
    moved = np.linalg.norm(found - at, axis=1)
    assert not moved[:5].any() and moved[5:].min() > 1e-3 and moved.max() < 1
    order = np.random.default_rng(seed).permutation(60)
    again = blends(_rows(x[order], y[order]), at[order], chosen, "one", reach=1.0)
    np.testing.assert_allclose(again, found[order])
    rescaled = blends(_rows(x * np.float32([1, 8, 4]), 2 * y), at, chosen, "one", reach=1.0)
    np.testing.assert_allclose(rescaled, found)
    # The draws differ between uses, and with all that is known of the row.
    for other in (
        blends(_rows(x, y), at, chosen, "two", 1.0),
        blends(_rows(x, -y), at, chosen, "one", 1.0),
    ):
        assert np.abs(other - found)[5:].max(1).min() > 1e-6
