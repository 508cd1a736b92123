"""A released file gives every answer that it gave when it was written."""

import json
import pickle
import tarfile

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf
from scipy.spatial.distance import cdist

from keras_nnip import audit, conformalize, report, update
from keras_nnip._format.released import FORMAT_VERSION, arrays_of
from tests import support
from tests.released import FOLDER, answers, as_released
from tests.released.test_damaged_files import _head_group

pytestmark = pytest.mark.filterwarnings(
    "ignore::keras_nnip.UncertaintyWarning",
    "ignore:The structure of `inputs`",  # Keras says so of any Sequential that 3.6 saved.
)
FORMATS = sorted(FOLDER.glob("format_*/answers"))
each_format = pytest.mark.parametrize("folder", FORMATS, ids=lambda path: path.parent.name)


def _unpack(path, into):
    with tarfile.open(path) as archive:
        for member in archive:
            (into / member.name).write_bytes(archive.extractfile(member).read())


def _arrays(model):
    network = [w.numpy() for w in model.weights if not w.name.startswith("nnip_")]
    return network + [v for _, v in sorted(model.layers[-1]._state.now().vectors.items())]


@pytest.mark.parametrize(
    ("version", "name"),
    [
        # Today's code wrote the newest files, so they have the least to show.
        pytest.param(version, name, marks=[pytest.mark.slow] * (version == FORMAT_VERSION))
        for name, case in answers.CASES.items()
        for version in range(case.since, FORMAT_VERSION + 1)
    ],
)
def test_every_answer_is_the_released_one(version, name, tmp_path, untraced, monkeypatch):
    as_released(version, monkeypatch)
    _unpack(FOLDER / f"format_{version}" / "answers" / f"{name}.tar.xz", tmp_path)
    model = keras.saving.load_model(tmp_path / "model.keras")
    from_weights = answers.CASES[name].build()
    from_weights.load_weights(tmp_path / "model.weights.h5")
    for other in (from_weights, pickle.loads((tmp_path / "model.pickle").read_bytes())):
        assert report(other) == report(model)
        for ours, theirs in zip(_arrays(other), _arrays(model), strict=True):
            # A head that was built with no loss has room for any likelihood.
            np.testing.assert_array_equal(ours[: len(theirs)], theirs)

    expected = np.load(tmp_path / "answers.npz")
    found = answers.answers(name, model, answers.Data(**np.load(tmp_path / "data.npz")))
    for key, value in expected.items():
        # These follow a call of `track`, which in format 2 left the sum alone.
        if version == 2 and key.startswith("after update: total, "):
            continue
        if version < 4 and np.isnan(found[key]).all():
            # These releases gave the overall answer for groups and classes that they did not know.
            overall = expected.get(key.removesuffix(" by group"), value)
            assert "set by" in key or np.allclose(value, overall, 1e-3, 1e-4), key
            continue
        if version < 4 and key.startswith("after track"):
            # It now spreads ties, and starts from a guarantee's own intervals.
            assert 0.8 < np.ptp(found[key], 0).mean() / np.ptp(value, 0).mean() < 1.25
            continue
        assert found[key].shape == value.shape, key
        tolerance = answers.CASES[name].tolerance
        # `update` keeps a sample of its rows, by hashes that follow the last bits of the offsets.
        margin = tolerance / 10
        if key.startswith("after update") and support.BACKEND != "tensorflow":
            margin = 0.05 if key.endswith("p_value") else tolerance
        differs = ~np.isclose(found[key], value, tolerance, margin, equal_nan=True)
        allowed = any(word in key for word in answers.STEPPED)
        rows = np.unique(np.nonzero(np.atleast_1d(differs))[0])
        assert len(rows) <= allowed, (key, found[key][differs], value[differs])


def _format_2(name, folder):
    _unpack(FOLDER / "format_2" / "answers" / f"{name}.tar.xz", folder)
    return answers.Data(**np.load(folder / "data.npz"))


@pytest.mark.parametrize("version", [2, 3])
def test_an_older_head_learns_from_update_and_keeps_none_of_its_rows(version, tmp_path):
    _unpack(FOLDER / f"format_{version}" / "answers" / "tracked.tar.xz", tmp_path)
    model = keras.saving.load_model(tmp_path / "model.keras")
    x, y = answers.Data(**np.load(tmp_path / "data.npz")).rows(model, answers.NEW, 6)
    before = model(x).predictive()
    y = np.asarray(before.quantile(0.8))
    update(model, x, y)
    after, blocks = model(x).predictive(), model.layers[-1]._state.blocks()
    assert np.mean(np.abs(after.loc - y)) < np.mean(np.abs(before.loc - y))
    embedded = blocks["process"].features.embed(tf.cast(x, tf.float64))
    smoother = blocks["predictive"].smoother
    assert cdist(embedded, blocks["process"].extrapolation.landmarks).min() > 1e-3
    assert cdist(embedded @ smoother.transform, smoother.used).min() > 1e-3


def test_an_older_classifier_says_what_it_holds_too_little_for(tmp_path):
    name = next(
        n for n, c in answers.CASES.items() if "categ" in c.loss and "conformalize" in c.steps
    )
    _unpack(FOLDER / "format_3" / "answers" / f"{name}.tar.xz", tmp_path)
    model = keras.saving.load_model(tmp_path / "model.keras")
    x, y = answers.Data(**np.load(tmp_path / "data.npz")).rows(model, answers.HELD_OUT)
    with pytest.raises(RuntimeError, match=r"calibrate\(model, x, y\) again"):
        model(x).probability_interval()
    with pytest.raises(RuntimeError, match=r"conformalize\(.*\) again"):
        model(x).select(0.6)
    conformalize(model, x, y)
    assert np.any(model(x).select(0.6)) and audit(model, x, y, precisions=0.6).decisions


def test_a_format_2_band_is_bonferronis_on_the_stored_thresholds(tmp_path):
    data = _format_2("bounds", tmp_path)
    model = keras.saving.load_model(tmp_path / "model.keras")
    dist = model(data.x[answers.NEW])
    for groups in (None, data.groups(answers.NEW)):

        def band(dist, groups=groups):
            return dist.interval(0.85, groups=groups, simultaneous=True)

        for found in (band(dist), tf.function(band)(dist)):
            np.testing.assert_allclose(found, dist.interval(0.95, groups=groups), 1e-5, 1e-6)


def test_a_format_2_head_knows_its_bounds(tmp_path):
    bounded, unbounded = models = [answers.CASES[name].build() for name in ("bounds", "tracked")]
    for name, model in zip(("bounds", "tracked"), models, strict=True):
        _format_2(name, tmp_path)
        model.load_weights(tmp_path / "model.weights.h5")
    unbounded.set_weights(bounded.get_weights())
    bounded.load_weights(tmp_path / "model.weights.h5")
    for model in models:
        with pytest.raises(RuntimeError, match="stale"):
            report(model)


def test_a_format_2_scale_has_no_limit(tmp_path):
    x, model = _format_2("tracked", tmp_path).x[:50], answers.CASES["tracked"].build()
    scales = []
    for _ in range(2):
        with h5py.File(tmp_path / "model.weights.h5", "r+") as file:
            _head_group(file)["predictive.spread.log_scales"][...] += 10
        model.load_weights(tmp_path / "model.weights.h5")
        scales += [model(x).predictive().scale]
    np.testing.assert_allclose(scales[1] / scales[0], np.exp(10), 1e-2)


@each_format
@pytest.mark.filterwarnings("ignore:Trying to unpickle")
def test_a_pickled_estimator_and_report_open(folder, tmp_path):
    _unpack(folder / "estimator.tar.xz", tmp_path)
    estimator, summary = pickle.loads((tmp_path / "estimator.pickle").read_bytes())
    expected = np.load(tmp_path / "answers.npz")
    found = estimator.predict_interval(expected["x"], 0.9)
    np.testing.assert_allclose(found, expected["interval"], rtol=1e-3, atol=1e-4)
    assert summary == report(estimator.model_) and summary.guarantee == "conformal"
    if folder.parent.name != "format_2":
        result = pickle.loads((tmp_path / "audit.pickle").read_bytes())
        assert str(result) and "decisions" in result.to_dict()
        assert result.columns == (0,) and f"{result.coverage:.1%}" in result.to_html()


def test_a_censored_head_keeps_its_promise_and_no_other(tmp_path):
    _unpack(FOLDER / "format_4" / "answers" / "censored.tar.xz", tmp_path)
    model, saved = (
        keras.models.load_model(tmp_path / "model.keras"),
        np.load(tmp_path / "answers.npz"),
    )
    np.testing.assert_allclose(model(saved["x"]).interval(side="lower")[0], saved["low"], atol=1e-3)
    with pytest.raises(ValueError, match="censored"):
        model(saved["x"]).interval()
    assert model.layers[-1].get_config()["censored"]


@each_format
def test_each_formats_list_has_the_arrays_of_its_release(folder):
    shapes = json.loads((folder / "default_shapes.json").read_text())
    # The default heads have no offsets and no other columns.
    rest = arrays_of(int(folder.parent.name[-1])) ^ set().union(*shapes.values())
    assert all(name.startswith(("exposure.", "counts.", "process.others.")) for name in rest)


def test_the_arrays_keep_their_names_and_default_shapes():
    path = FOLDER / f"format_{FORMAT_VERSION}" / "answers" / "default_shapes.json"
    assert answers.default_shapes() == json.loads(path.read_text())
