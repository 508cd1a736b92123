"""The plots, judged by the data that they draw."""

import io
import sys

import keras
import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

from keras_nnip import SparseGPHead, calibrate, plots, predict, report

X = np.random.default_rng(0).normal(size=(200, 2)).astype("float32")
Y = np.sin(X[:, 0]) + 0.2 * np.random.default_rng(1).normal(size=200)
LABELS = np.digitize(X[:, 0], [-0.5, 0.5])


def network(inputs, outputs=1, activation=None):
    keras.utils.set_random_seed(0)
    hidden, readout = keras.layers.Dense(8, "relu"), keras.layers.Dense(outputs, activation)
    return keras.Sequential([keras.Input((inputs,)), hidden, readout, SparseGPHead(num_points=16)])


def calibrated(x, y, outputs=1, activation=None):
    model = network(x.shape[1], outputs, activation)
    calibrate(model, x, y)
    return model


@pytest.fixture(scope="module")
def line():
    return calibrated(X[:, :1], Y)


@pytest.fixture(scope="module")
def plane():
    return calibrated(X, np.stack([Y, -Y], 1), 2)


@pytest.fixture(scope="module")
def categorical():
    return calibrated(X, None, 3, "softmax")


@pytest.fixture(scope="module")
def bernoulli():
    return calibrated(X, None, 1, "sigmoid")


@pytest.fixture
def ax():
    return Figure().subplots()


def curve(plot, *args, **kwargs):
    return plot(*args, ax=Figure().subplots(), **kwargs).lines[-1].get_data()


def test_band_draws_the_two_intervals_apart(line, ax):
    assert plots.band(line, X[:, 0], Y, limits=(-5, 5), level=0.9, ax=ax) is ax
    grid, mean = ax.lines[0].get_data()
    dist = predict(line, grid[:, None].astype("float32"))
    assert (grid[0], grid[-1]) == ax.get_xlim() == (-5, 5)
    np.testing.assert_allclose(mean, dist.mean()[:, 0])
    *fills, points = ax.collections
    for fill, variance in zip(fills, [dist.variance(), dist.epistemic_variance()], strict=True):
        across, up = fill.get_paths()[0].vertices.T
        width = [np.ptp(up[across == at]) for at in grid]
        np.testing.assert_allclose(width, 2 * 1.64485 * np.sqrt(variance)[:, 0], rtol=1e-4)
    np.testing.assert_allclose(points.get_offsets(), np.stack([X[:, 0], Y], 1))


def test_band_without_targets_has_no_points_and_a_margin(line, ax):
    plots.band(line, [0.0, 4.0], ax=ax)
    assert len(ax.collections) == 2
    assert ax.get_xlim() == (-1, 5)


def test_column_names_stay_text(line, bernoulli, ax):
    frame = pd.DataFrame(X, columns=[r"$\nonsense$", "from $1 to $2^"])
    plots.band(line, frame.iloc[:, :1], frame.iloc[:, 1], ax=ax)
    for drawn in (ax, plots.surface(bernoulli, frame, ax=Figure().subplots())):
        assert [drawn.get_xlabel(), drawn.get_ylabel()] == list(frame.columns)
        drawn.figure.savefig(io.BytesIO(), dpi=20)


@pytest.mark.parametrize("name", ["categorical", "bernoulli"])
def test_surface_puts_each_probability_in_its_place(name, request, ax):
    model = request.getfixturevalue(name)
    assert plots.surface(model, X, LABELS > 0, limits=((0, 1), (-10, 0)), ax=ax) is ax
    image = ax.images[0]
    assert (image.origin, *image.get_extent()) == ("lower", 0, 1, -10, 0)
    expected = np.max(model(np.array([[0.205, -2.95]])).probs())
    assert image.get_array()[70, 20] == pytest.approx(expected, rel=1e-4)
    np.testing.assert_array_equal(ax.collections[-1].get_array(), LABELS > 0)


def test_surface_of_a_regression_is_novelty_on_a_log_scale(plane, ax):
    image = plots.surface(plane, X, ax=ax).images[0]
    assert isinstance(image.norm, LogNorm)
    assert image.get_array()[50, 50] < report(plane).usual_novelty < image.get_array().max()
    assert list(ax.collections[0].levels) == [report(plane).usual_novelty]


@pytest.mark.parametrize("name", ["line", "plane"])
def test_reliability_counts_the_targets_in_each_interval(name, request):
    model = request.getfixturevalue(name)
    x = X[:, : model.input_shape[1]]
    dist = predict(model, x)
    y = np.squeeze(dist.quantile(np.linspace(0.0025, 0.9975, 200, dtype="float32")[:, None]))
    levels, inside = curve(plots.reliability, model, x, y)
    np.testing.assert_allclose(inside, levels, atol=1e-9)


def test_reliability_of_a_categorical_model(categorical):
    probs = predict(categorical, X).probs().numpy()
    order = np.argsort(probs.max(1))
    for labels in (LABELS, LABELS[:, None], np.eye(3)[LABELS]):
        promised, happened = curve(plots.reliability, categorical, X, labels)
        for drawn, each in [(promised, probs.max(1)), (happened, probs.argmax(1) == LABELS)]:
            np.testing.assert_allclose(drawn, each[order].reshape(10, -1).mean(1), rtol=1e-5)


def test_reliability_of_a_bernoulli_model(bernoulli):
    probs = predict(bernoulli, X).probs().numpy()
    y = probs > np.median(probs)
    for labels in (y, y[:, 0], np.eye(2)[y[:, 0].astype(int)]):
        assert list(curve(plots.reliability, bernoulli, X, labels)[1]) == [0] * 5 + [1] * 5


@pytest.mark.parametrize("by", ["uncertainty", "novelty"])
def test_rejection_of_a_regression(line, by):
    dist = predict(line, X[:, :1])
    order = np.argsort((dist.novelty() if by == "novelty" else dist.variance())[:, 0])
    squares = np.square(Y - dist.numpy()[:, 0])[order]
    rejected, error = curve(plots.rejection, line, X[:, :1], Y, by=by)
    assert list(rejected[[0, 100, -1]]) == [0, 0.5, 0.9]
    expected = [np.sqrt(squares[:kept].mean()) for kept in (200, 100, 20)]
    np.testing.assert_allclose(error[[0, 100, -1]], expected, rtol=1e-2)


@pytest.mark.parametrize("name", ["categorical", "bernoulli"])
def test_rejection_drops_the_least_confident_first(name, request):
    model = request.getfixturevalue(name)
    probs = predict(model, X).probs().numpy()
    probs = np.hstack([1 - probs, probs]) if name == "bernoulli" else probs
    labels, doubtful = probs.argmax(1), np.argsort(probs.max(1))[:50]
    labels[doubtful] = (labels[doubtful] + 1) % probs.shape[1]
    error = curve(plots.rejection, model, X, labels)[1]
    assert error[0] == 0.25
    assert error[49] > 0 == error[50:].max()


def test_ties_do_not_depend_on_the_order_of_rows(bernoulli):
    x, y = np.zeros((16, 2), "float32"), np.arange(16) < 8
    np.testing.assert_allclose(curve(plots.rejection, bernoulli, x, y)[1], 0.5)
    assert list(curve(plots.reliability, bernoulli, x, y)[1]) == [0.5]


@pytest.mark.parametrize(
    ("plot", "name", "x", "y", "options", "message"),
    [
        (plots.band, "line", X, None, {}, r"shape \(rows, 1\)"),
        (plots.band, "plane", X[:, 0], None, {}, r"model takes \(None, 2\)"),
        (plots.band, "line", X[:, 0], Y[:5], {}, r"y has shape \(5,\)"),
        (plots.band, "line", X[:, 0], Y, {"level": 95}, "between 0 and 1"),
        (plots.band, "line", X[:, 0], Y, {"limits": (1, 0)}, "low, high"),
        (plots.band, "line", [np.nan], None, {}, "NaN"),
        (plots.surface, "plane", X, None, {"show": "probability"}, 'show="novelty"'),
        (plots.surface, "plane", X, None, {"show": "mean"}, "`show` must be"),
        (plots.surface, "plane", X, None, {"limits": (0, 1)}, "for each input"),
        (plots.reliability, "plane", X, Y, {}, r"as \(200, 2\)"),
        (plots.reliability, "plane", X * np.nan, Y, {}, "Drop the rows"),
        (plots.reliability, "plane", X[:0], Y[:0], {}, "no rows"),
        (plots.reliability, "categorical", X, LABELS + 1, {}, "from 0 to 2"),
        (plots.rejection, "bernoulli", X, LABELS, {}, "from 0 to 1"),
        (plots.rejection, "bernoulli", X, None, {}, "y is missing"),
        (plots.rejection, "bernoulli", X, LABELS, {"by": "luck"}, "`by` must be"),
    ],
)
def test_bad_input_is_explained_and_draws_nothing(plot, name, x, y, options, message, request, ax):
    with pytest.raises(ValueError, match=message):
        plot(request.getfixturevalue(name), x, y, ax=ax, **options)
    assert not ax.has_data()


def test_wrong_types_are_explained(bernoulli):
    with pytest.raises(TypeError, match="array of numbers"):
        plots.reliability(bernoulli, X, ["cat"] * 200)
    with pytest.raises(TypeError, match="one Matplotlib Axes"):
        plots.surface(bernoulli, X, ax=Figure().subplots(2))


def test_a_model_with_several_outputs_is_refused():
    inner = network(2)
    head = inner.outputs[0]
    model = keras.Model(inner.inputs[0], [head, inner.inputs[0] * 2])
    calibrate(inner, X, Y)
    with pytest.raises(ValueError, match="only output"):
        plots.reliability(model, X, Y)


def test_without_axes_it_makes_a_figure_and_changes_no_settings(line):
    matplotlib.get_backend()  # Matplotlib settles this setting on first use.
    before = dict(matplotlib.rcParams)
    ax = plots.band(line, X[:, 0])
    assert pyplot.fignum_exists(ax.figure.number)
    pyplot.close(ax.figure)
    assert dict(matplotlib.rcParams) == before


def test_without_matplotlib_it_says_what_to_install(line, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match=r'pip install "\.\[plots\]"'):
        plots.band(line, X[:, 0])
