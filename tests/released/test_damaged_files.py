"""A file that is not whole gets an error, and leaves the head as it was."""

import json
import shutil
import zipfile

import h5py
import keras
import numpy as np
import pytest

from keras_nnip import SparseGPHead, calibrate, conformalize, report
from tests import released, support

X, Y = support.table()


def _head_group(file):
    names = []
    file.visit(names.append)
    return file[next(name for name in names if name.endswith("/header"))].parent


def _saved(model, path):
    model.save_weights(path)
    with h5py.File(path) as file:
        return {name: array[()] for name, array in _head_group(file).items()}


@pytest.fixture(scope="module")
def model():
    model = support.calibrated(bounds=(-5, None))
    conformalize(model, *support.table(seed=1))
    return model


@pytest.fixture
def store(model, tmp_path):
    return _saved(model, tmp_path / "m.weights.h5")


def _released(folder, name):
    model, path = released.MODELS[name](), released.FOLDER / folder / f"{name}.weights.h5"
    model.load_weights(path)
    with h5py.File(path) as file:
        return model, {key: array[()] for key, array in _head_group(file).items()}


def _with_header(store, change):
    header = change(json.loads(store["header"].tobytes()))
    return store | {"header": np.frombuffer(json.dumps(header).encode(), np.uint8)}


def _without(mapping, unwanted):
    return {name: value for name, value in mapping.items() if name != unwanted}


def _assert_refused(model, store, match="damaged"):
    before = model.get_weights()
    with pytest.raises(ValueError, match=match):
        model.layers[-1].load_own_variables(store)
    support.assert_same_weights(model, before)


@pytest.mark.parametrize("folder", ["format_1", "format_2", "format_3", "format_4"])
@pytest.mark.parametrize("name", ["full", "image", "spectral"])
def test_every_array_of_a_released_file_is_missed(folder, name):
    model, store = _released(folder, name)
    for key in store:
        _assert_refused(model, _without(store, key))


def test_a_regression_file_that_lists_no_blocks_misses_its_predictive():
    model, store = _released("format_2", "full")
    assert "blocks" not in json.loads(store["header"].tobytes())
    rest = {name: value for name, value in store.items() if not name.startswith("predictive.")}
    _assert_refused(model, rest, "lacks the arrays.*(gram|predictive)")
    # Of fewer than 20 rows, it had none.
    few = _with_header(rest, lambda h: h | {"notes": h["notes"] | {"distinct_rows": 19}})
    model.layers[-1].load_own_variables(few)
    assert report(model).rows == 250


def test_every_array_and_every_block_of_a_new_file_is_missed(model, store):
    for key in store:
        _assert_refused(model, _without(store, key))
    for block in {name.split(".")[0] for name in store} - {"header"}:
        rest = {name: value for name, value in store.items() if not name.startswith(f"{block}.")}
        _assert_refused(model, rest)
    _assert_refused(model, {"header": store["header"]})


@pytest.mark.parametrize("name", ["future.rows", "conformal.future", "future"])
def test_an_unknown_array_is_named(model, store, name):
    _assert_refused(model, store | {name: np.ones(())}, f"unknown.*{name}")


def test_every_field_of_the_header_is_checked(model, store):
    header = json.loads(store["header"].tobytes())
    for field in header:
        _assert_refused(model, _with_header(store, lambda h, f=field: h | {f: -0.5}), ".")
        _assert_refused(model, _with_header(store, lambda h, f=field: _without(h, f)))
    changes = [("format", 0), ("layout", {}), ("notes", {}), ("kernel", {}), ("method", "fuln")]
    for change in [*changes, ("num_points", 7), ("blocks", ["future"]), ("blocks", [{}])]:
        _assert_refused(model, _with_header(store, lambda h, c=change: h | dict([c])))
    _assert_refused(model, _with_header(store, lambda h: h | {"likelihood": "x"}), "likelihood")


@pytest.mark.parametrize("text", [b"", b"\xff\xfe\x00", b"[1, 2]", b"null", b'{"format": 2, "lay'])
def test_an_unreadable_header(model, store, text):
    _assert_refused(model, store | {"header": np.frombuffer(text, np.uint8)}, "unreadable")


def test_wrong_values_and_shapes(model, store):
    for number in (0, 1.5, 9, -1):
        _assert_refused(model, store | {"stamp.likelihood": np.array(number, float)})
    _assert_refused(model, store | {"conformal.groups": np.ones(3)}, "damaged.*has shape")
    for value in (np.nan, np.inf, b"one"):
        _assert_refused(model, store | {"process.signal": np.array([value])}, "finite numbers")


def test_a_head_of_another_size_stays_as_it_was(model, tmp_path):
    path = tmp_path / "m.weights.h5"
    other = support.mlp(SparseGPHead())
    other.layers[0].set_weights(model.layers[0].get_weights())
    model.save_weights(path)
    shutil.copy(path, tmp_path / "whole.weights.h5")
    with h5py.File(path, "r+") as file:
        del _head_group(file)["conformal.thresholds.scores"]
    head = other.layers[-1]
    config, sizes = head.get_config(), [weight.shape for weight in head.weights]
    for damaged in (other, model):
        with pytest.raises(ValueError, match=r"lacks the arrays.*conformal.thresholds.scores"):
            damaged.load_weights(path)
    assert (head.get_config(), [weight.shape for weight in head.weights]) == (config, sizes)
    other.load_weights(tmp_path / "whole.weights.h5")
    assert report(other) == report(model) and report(model).guarantee == "conformal"


@pytest.mark.parametrize("name", ["m.keras", "m.weights.h5"])
@pytest.mark.filterwarnings("ignore:A total of 1 objects")
def test_the_remedy_saves_a_network_whose_read_out_is_in_the_head(model, name, tmp_path):
    path = tmp_path / "m.weights.h5"
    model.save_weights(path) if name == path.name else model.save(tmp_path / name)
    parts = {}
    if name != path.name:
        with zipfile.ZipFile(tmp_path / name) as archive:
            parts = {each: archive.read(each) for each in archive.namelist()}
        path.write_bytes(parts["model.weights.h5"])
    with h5py.File(path, "r+") as file:
        del _head_group(file)["process.signal"]
    if parts:
        with zipfile.ZipFile(tmp_path / name, "w") as archive:
            for each, data in (parts | {"model.weights.h5": path.read_bytes()}).items():
                archive.writestr(each, data)

    again = keras.models.clone_model(model)
    with pytest.raises(ValueError, match="skip_mismatch=True"):
        again.load_weights(tmp_path / name)
    again.load_weights(tmp_path / name, skip_mismatch=True)
    calibrate(again, X, Y)
    np.testing.assert_array_equal(again(X).mean(), model(X).mean())
    np.testing.assert_allclose(again(X).stddev(), model(X).stddev(), rtol=1e-3)


def test_a_file_with_other_outputs_is_no_damage(store):
    _assert_refused(support.compiled(units=2), store, "Build the model as it was saved")


def test_an_uncalibrated_head_is_no_damage(model, tmp_path):
    support.compiled().save(tmp_path / "m.keras")
    with pytest.raises(RuntimeError, match="not calibrated"):
        report(keras.saving.load_model(tmp_path / "m.keras"))
