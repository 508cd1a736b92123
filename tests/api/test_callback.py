"""Calibration inside `fit`, on every kind of data."""

import itertools

import grain
import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from keras import layers

from keras_nnip import UncertaintyCallback, UncertaintyWarning, calibrate, predict, report
from tests import support

X, Y = support.table(160)
VALID = support.table(64, seed=1)


def _batches(x, y):
    return [(x[i : i + 32], y[i : i + 32]) for i in range(0, len(x), 32)]


class Rows(keras.utils.PyDataset):
    def __init__(self, x, y):
        super().__init__()
        self.batches = _batches(x, y)

    def __len__(self):
        return len(self.batches)

    def __getitem__(self, index):
        return self.batches[index]


class Opened(Rows):
    """It has rows only during an epoch."""

    batch = None

    def on_epoch_begin(self):
        self.batch = self.batches.__getitem__

    def on_epoch_end(self):
        self.batch = None

    def __getitem__(self, index):
        return self.batch(index)


class DataLoader:
    """Stands for PyTorch's, which the tests on TensorFlow do not need."""

    def __iter__(self):
        return iter(_batches(X, Y))


def _dataset(x, y):
    return tf.data.Dataset.from_tensor_slices((x, y)).batch(32)


def _generator(x, y, epochs):
    yield from itertools.chain.from_iterable(itertools.repeat(_batches(x, y), epochs))


STEPS = {"steps_per_epoch": 5, "validation_steps": 2}
FORMS = {
    "arrays": lambda: {"x": X, "y": Y[:, None], "validation_data": VALID},
    "pandas": lambda: {"x": pd.DataFrame(X), "y": pd.Series(Y), "validation_data": VALID},
    "split": lambda: {"x": np.r_[X, VALID[0]], "y": np.r_[Y, VALID[1]], "validation_split": 0.285},
    "zero weights": lambda: {
        "x": np.r_[X, X + 9],
        "y": np.r_[Y, Y + 99],
        "sample_weight": np.repeat([7.0, 0.0], 160),
        "validation_data": VALID,
    },
    "tf.data": lambda: {"x": _dataset(X, Y).shuffle(5), "validation_data": _dataset(*VALID)},
    "endless": lambda: {
        "x": _dataset(X, Y).repeat(),
        "validation_data": _dataset(*VALID).repeat(),
        **STEPS,
    },
    "PyDataset": lambda: {"x": Rows(X, Y), "validation_data": Rows(*VALID)},
    "generator": lambda: {
        "x": _generator(X, Y, 2),
        "validation_data": _generator(*VALID, 9),
        **STEPS,
    },
    "one pass": lambda: {"x": _generator(X, Y, 1), "validation_data": _generator(*VALID, 1)},
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.filterwarnings("ignore:`shuffle=True`", "ignore:Your input ran out")
@pytest.mark.slow
def test_every_form_of_data_gives_what_calibrate_gives_on_arrays(form):
    model = support.compiled()
    model.fit(**FORMS[form](), epochs=2, callbacks=[UncertaintyCallback()], verbose=0)
    assert (report(model).rows, report(model).validation_rows) == (160, 64)
    found = support.sd(model, X)
    calibrate(model, X, Y, validation_data=VALID)
    np.testing.assert_allclose(found, support.sd(model, X), rtol=1e-3)


def test_calibrate_takes_streams_too():
    model = support.compiled()
    calibrate(model, X, Y)
    expected = support.sd(model, X)
    grained = grain.MapDataset.source(list(zip(X, Y, strict=True))).batch(32)
    for data, steps in [
        (grained, None),
        (grained.repeat().to_iter_dataset(), 5),
        (type("Loader", (DataLoader,), {})(), None),
        (Opened(X, Y), None),
        (_generator(X, Y, 1), None),
        (_dataset(X, Y).repeat(), 5),
        (Rows(X, Y), None),
    ]:
        assert calibrate(model, data, steps=steps).rows == 160
        np.testing.assert_allclose(support.sd(model, X), expected, rtol=1e-3)
    for endless in (_dataset(X, Y).repeat(), grained.repeat()):
        with pytest.raises(ValueError, match=r"never ends.*steps"):
            calibrate(model, endless)


def test_dict_inputs():
    inputs = {"a": keras.Input((2,), name="a"), "b": keras.Input((1,), name="b")}
    hidden = layers.Dense(8, "relu")(layers.Concatenate()(list(inputs.values())))
    model, x = keras.Model(inputs, support.head()(hidden)), {"a": X[:, :2], "b": X[:, 2]}
    model.compile("adam", "mse")
    model.fit(x, Y, callbacks=[UncertaintyCallback()], verbose=0)
    support.assert_usable(predict(model, x))


@pytest.mark.parametrize("order", [1, -1])
def test_early_stopping_in_either_order(order):
    model = support.compiled()
    # Maximising the loss makes the first epoch the best, so the weights are sure to be restored.
    stopping = keras.callbacks.EarlyStopping(
        "loss", mode="max", patience=1, restore_best_weights=True
    )
    history = model.fit(
        X, Y, epochs=9, callbacks=[UncertaintyCallback(every=1), stopping][::order], verbose=0
    )
    assert len(history.epoch) < 9 and stopping.best_epoch == 0
    support.assert_usable(predict(model, X))


def test_the_averaged_weights_of_an_ema_optimiser_are_the_ones_calibrated():
    model = support.compiled()
    model.compile(keras.optimizers.Adam(use_ema=True), "mse")
    model.fit(X, Y, epochs=2, callbacks=[UncertaintyCallback()], verbose=0)
    support.assert_usable(predict(model, X))


def test_every_k_epochs_and_the_history(tmp_path):
    model, path = support.compiled(), str(tmp_path / "{epoch}.keras")
    callbacks = [UncertaintyCallback(every=2), keras.callbacks.ModelCheckpoint(path)]
    fitted = model.fit(X, Y, epochs=3, validation_data=VALID, callbacks=callbacks, verbose=0)
    history = pd.DataFrame(fitted.history)
    np.testing.assert_array_equal(history.gp_rows, [np.nan, 160, 160])
    nll = -np.mean(model(VALID[0]).log_prob(VALID[1]))
    # The figure is from before the centre learnt from these rows.
    assert nll < history.val_gp_nll[2] < nll + 0.05
    baseline = np.log(2 * np.pi * np.e * history.val_loss[2]) / 2
    assert history.val_gp_baseline_nll[2] == pytest.approx(baseline, rel=1e-4)
    support.assert_usable(predict(keras.saving.load_model(path.format(epoch=2)), X))
    with pytest.raises(RuntimeError, match="not calibrated"):
        predict(keras.saving.load_model(path.format(epoch=1)), X)


def test_progress_follows_verbose(capsys):
    model, callback = support.compiled(), UncertaintyCallback()
    model.fit(X, Y, callbacks=[callback], verbose=0)
    assert capsys.readouterr().out == ""
    model.fit(X, Y, callbacks=[callback], verbose=1)
    printed = capsys.readouterr().out
    assert "/batch" in printed and printed.count("Calibrated on 160 rows") == 1


def test_a_model_without_a_head_is_refused_before_training():
    model = support.mlp(layers.Dense(1))
    model.compile("adam", "mse")
    with pytest.raises(ValueError, match="no SparseGPHead"):
        model.fit(X, Y, callbacks=[UncertaintyCallback()], verbose=0)
    assert model.optimizer.iterations.numpy() == 0


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"y": np.r_[Y[1:], np.inf], "validation_split": 0.2}, "infinity in the target"),
        ({"y": np.r_[Y[1:], np.nan]}, "which this loss does not skip"),
        ({"y": np.r_[Y[1:], -10]}, "outside the head's `bounds`"),
        ({"y": np.c_[Y, Y]}, "2 values a row"),
        ({"y": np.ma.masked_greater(Y, 1)}, "masked array"),
        ({"x": pd.DataFrame(X)[::-1], "y": pd.Series(Y), "validation_split": 0.2}, "orders"),
        ({"x": _dataset(X, np.c_[Y, Y]), "y": None}, "2 values a row"),
    ],
)
def test_what_calibration_cannot_read_is_refused_before_the_first_epoch(data, message):
    model = support.compiled(bounds=(-9, None))
    with pytest.raises(ValueError, match=message):
        model.fit(
            **{"x": X, "y": Y} | data, shuffle=False, callbacks=[UncertaintyCallback()], verbose=0
        )
    assert int(model.optimizer.iterations.numpy()) == 0


@pytest.mark.parametrize("order", [1, -1])
def test_a_failed_calibration_costs_neither_the_training_nor_its_backup(order, tmp_path):
    model, folder = support.mlp(support.head()), tmp_path / "backup"
    model.compile("sgd", "mse", run_eagerly=True)

    def fit(y, epochs):
        callbacks = [UncertaintyCallback(every=1), keras.callbacks.BackupAndRestore(str(folder))]
        data = {"x": X[:64], "y": Y[:64], "validation_data": Rows(VALID[0], y), "batch_size": 64}
        return model.fit(**data, epochs=epochs, callbacks=callbacks[::order], verbose=0)

    with pytest.warns(UncertaintyWarning, match="Calibration failed.*infinity"):
        assert fit(np.r_[VALID[1][1:], np.inf], 2).epoch == [0, 1]
    with pytest.raises(RuntimeError, match="not calibrated"):
        predict(model, X)
    assert folder.exists() and fit(VALID[1], 3).epoch == [2]
    assert not folder.exists() and report(model).validation_rows == 64


def test_an_interrupted_fit_leaves_nothing_behind():
    def interrupt(*_):
        raise KeyboardInterrupt

    model, callback = support.compiled(), UncertaintyCallback()
    stopper = keras.callbacks.LambdaCallback(on_epoch_end=interrupt)
    with pytest.raises(KeyboardInterrupt):
        model.fit(
            _generator(X, Y, 2),
            steps_per_epoch=5,
            shuffle=False,
            callbacks=[callback, stopper],
            verbose=0,
        )
    with pytest.raises(RuntimeError, match="not calibrated"):
        model(X).stddev()
    model.fit(*VALID, callbacks=[callback], verbose=0)
    assert report(model).rows == 64
