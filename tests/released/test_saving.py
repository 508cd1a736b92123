"""Models come back whole: from files, in a new process, and from earlier releases."""

import json
import pickle
import zipfile

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf
import tensorflow_probability as tfp
from keras import layers

from keras_nnip import SparseGPHead, calibrate, kernels, predict, report
from keras_nnip._format.released import FORMAT_VERSION
from keras_nnip._tasks.regression import Regression
from tests import released, support

X, Y = support.table()


@keras.saving.register_keras_serializable("tests")
class Quadratic(kernels.Kernel):
    def __init__(self, length=1.0):
        self.length = length

    def to_tfp(self, dtype):
        return tfp.math.psd_kernels.RationalQuadratic(length_scale=tf.constant(self.length, dtype))

    def get_config(self):
        return {"length": self.length}


@keras.saving.register_keras_serializable("tests")
class Subclassed(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.head = support.head(hidden=layers.Dense(8, "relu"))

    def call(self, x):
        return self.head(x)


@pytest.fixture(scope="module")
def model():
    return support.calibrated()


@pytest.mark.optimised
def test_both_kinds_of_file_open_in_a_new_process(model, tmp_path):
    model.save(tmp_path / "m.keras")
    model.save_weights(tmp_path / "m.weights.h5")
    script = f"""
import keras, numpy as np, keras_nnip
from tests import support
first, second = keras.saving.load_model({str(tmp_path / "m.keras")!r}), support.compiled()
second.load_weights({str(tmp_path / "m.weights.h5")!r})
np.save({str(tmp_path / "sd.npy")!r}, [support.sd(m, support.table()[0]) for m in (first, second)])
"""
    support.run_python("-W", "error:The error bars", "-c", script)
    # On JAX and PyTorch, only that process optimises its graphs.
    tolerance = 1e-4 * (support.BACKEND != "tensorflow")
    np.testing.assert_allclose(np.load(tmp_path / "sd.npy"), 2 * [support.sd(model, X)], tolerance)


def test_pickle_and_clone(model):
    clone = keras.models.clone_model(model)
    with pytest.raises(RuntimeError, match="not calibrated"):
        predict(clone, X)
    clone.set_weights(model.get_weights())
    for copy in (clone, pickle.loads(pickle.dumps(model))):
        np.testing.assert_array_equal(predict(copy, X).stddev(), predict(model, X).stddev())
        assert report(copy) == report(model)


@pytest.mark.parametrize(
    "build",
    [
        Subclassed,
        lambda: support.compiled(kernel=Quadratic(2.0)),
        lambda: support.compiled(kernel=Quadratic(2.0), method="units"),
        lambda: support.compiled(kernel=kernels.NTK(), method="weights", noise=0.3),
    ],
)
@pytest.mark.filterwarnings("ignore:The units explain")
def test_round_trips(build, tmp_path):
    model = build()
    calibrate(model, X, Y)
    model.save(tmp_path / "m.keras")
    loaded = keras.saving.load_model(tmp_path / "m.keras")
    np.testing.assert_array_equal(predict(loaded, X).stddev(), predict(model, X).stddev())


def test_a_later_default_does_not_break_an_older_file(tmp_path, monkeypatch):
    with monkeypatch.context() as then:
        then.setattr(Regression, "default_points", 8)
        old = support.calibrated(num_points=None, kernel=kernels.RBF())
    old.save_weights(tmp_path / "m.weights.h5")
    new = support.mlp(SparseGPHead())
    new.load_weights(tmp_path / "m.weights.h5")
    np.testing.assert_array_equal(support.sd(new, X), support.sd(old, X))
    assert new.count_params() == old.count_params()
    with pytest.raises(ValueError, match=r"num_points=8.*num_points=16"):
        support.compiled().load_weights(tmp_path / "m.weights.h5")


def test_a_file_does_not_depend_on_tensorflows_random_stream(model, tmp_path, monkeypatch):
    model.save(tmp_path / "m.keras")
    normal = tf.random.stateless_normal
    monkeypatch.setattr(tf.random, "stateless_normal", lambda *a, **k: normal(*a, **k)[::-1] / 2)
    loaded = keras.saving.load_model(tmp_path / "m.keras")
    np.testing.assert_array_equal(support.sd(loaded, X), support.sd(model, X))


def test_a_newer_format_is_refused(model, tmp_path):
    model.save_weights(tmp_path / "m.weights.h5")
    with h5py.File(tmp_path / "m.weights.h5", "r+") as file:
        group = file["layers/sparse_gp_head/vars"]
        header = json.loads(group.pop("header")[()].tobytes()) | {"format": 99}
        group["header"] = np.frombuffer(json.dumps(header).encode(), np.uint8)
    with pytest.raises(ValueError, match=r"format 99.*Upgrade keras_nnip"):
        support.compiled().load_weights(tmp_path / "m.weights.h5")
    model.save(tmp_path / "m.keras")
    with (
        zipfile.ZipFile(tmp_path / "m.keras") as old,
        zipfile.ZipFile(tmp_path / "n.keras", "w") as new,
    ):
        for name in old.namelist():
            text = old.read(name)
            new.writestr(
                name,
                text.replace(b'"format": %d' % FORMAT_VERSION, b'"format": 99')
                if "config" in name
                else text,
            )
    with pytest.raises((ValueError, TypeError), match=r"format 99.*Upgrade keras_nnip"):
        keras.saving.load_model(tmp_path / "n.keras")


@pytest.mark.parametrize(
    "path", sorted(released.FOLDER.glob("*/*.npz")), ids=lambda p: f"{p.parent.name}-{p.stem}"
)
def test_released_files_open_whole(path, monkeypatch):
    if path.stem == "words" and support.BACKEND != "tensorflow":
        pytest.skip("Keras runs a network of strings only on TensorFlow.")
    expected, build = np.load(path), released.MODELS[path.stem]
    from_weights, from_archive, version = build(), build(), int(path.parent.name[-1])
    from_weights.load_weights(path.with_suffix(".weights.h5"))
    from_archive.load_weights(path.with_suffix(".keras"))
    for model in (from_weights, from_archive, keras.saving.load_model(path.with_suffix(".keras"))):
        for name, value in released.outputs(model, expected["x"], version).items():
            np.testing.assert_allclose(value, expected[name], rtol=3e-3, atol=1e-6)
    released.as_released(version, monkeypatch)
    novelty = released.updated(model, expected["x"], expected["y"])
    np.testing.assert_allclose(novelty, expected["updated"], rtol=3e-3)


def test_the_current_format_has_released_files():
    saved = {path.stem for path in (released.FOLDER / f"format_{FORMAT_VERSION}").glob("*.npz")}
    assert saved == set(released.MODELS)
