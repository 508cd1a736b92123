"""Calibration as part of `fit`."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import keras

from keras_nnip import _private
from keras_nnip._api import calibrate, calibration
from keras_nnip._backend import backend
from keras_nnip._data.batches import Batches
from keras_nnip._data.models import batch_size_for, forget_traces
from keras_nnip._data.naming import Names
from keras_nnip._data.passes import rehearse
from keras_nnip._data.streams import Spool, is_generator, is_stream
from keras_nnip._data.workers import together
from keras_nnip._layer.checks import check_count
from keras_nnip._layer.report import Report
from keras_nnip._warnings import warn

_HISTORY = {
    "rows": "gp_rows",
    "explained": "gp_explained",
    "nll": "val_gp_nll",
    "coverage": "val_gp_coverage",
    "baseline_nll": "val_gp_baseline_nll",
    "baseline_coverage": "val_gp_baseline_coverage",
}


def _figures(report: Report) -> dict[str, float]:
    figures = {key: getattr(report, field) for field, key in _HISTORY.items()}
    if report.noise_sd:
        figures["gp_noise_sd"] = sum(report.noise_sd) / len(report.noise_sd)
    return {key: value for key, value in figures.items() if value is not None}


class _AtEnd(keras.callbacks.Callback):
    """Runs `action` when training ends, at its own place among the callbacks."""

    def __init__(self, action: Callable[[], None]) -> None:
        super().__init__()
        self.action = action

    def on_train_end(self, logs: object = None) -> None:
        self.action()


class UncertaintyCallback(keras.callbacks.Callback):
    """Calibrates every head when `fit` ends, on its own training and validation data.

    The report's figures go into the `History`, with NaN for the epochs that had no calibration.
    Data that it cannot use is refused before the first epoch, where that can be known. If a
    calibration fails later, it warns, `fit` goes on, and asking for error bars raises.

    Args:
        every: Also calibrate after each so many epochs, for checkpoints that have error bars.

    >>> history = calibrated_model.fit(x, y, epochs=2, verbose=0, callbacks=[UncertaintyCallback()])
    >>> history.history["gp_rows"]
    [nan, 200]
    """

    def __init__(self, *, every: int | None = None) -> None:
        super().__init__()
        self._every = check_count("every", every)
        self._fit: Any = None  # the `RunningFit`, while there is one
        self._epochs = 0
        self._history: dict[int, dict[str, float]] = {}
        self._names = Names()
        self._backups: list[keras.callbacks.Callback] = []

    def on_train_begin(self, logs: object = None) -> None:
        forget_traces(self.model)
        fit = _private.running_fit(self.model)
        if fit is None:
            raise RuntimeError(
                "UncertaintyCallback works only inside model.fit. After a training loop of your "
                "own, call keras_nnip.calibrate(model, x, y)."
            )
        if is_generator(fit.training[0]):
            spool = Spool(fit.steps and fit.steps * self.params["epochs"], fit.steps)
            fit = fit._replace(training=self._spooled(fit.epoch_iterator, spool))
        self._fit, self._epochs, self._history, self._names = fit, 0, {}, Names()
        with together(self.model), backend.undisturbed(self.model):
            if not is_stream(fit.given[0]):
                # A `validation_split` hides the whole indexes, and some frames' names.
                self._names.arranged(self.model, fit.given)
            for name, batches in self._batches().items():
                rehearse(self.model, batches, name)
        # It calibrates last, after EarlyStopping has restored the best weights. This is a new
        # list, since Keras is going through the old one.
        others = [each for each in fit.callbacks.callbacks if not isinstance(each, _AtEnd)]
        fit.callbacks.callbacks = [_AtEnd(self._hold_backups), *others, _AtEnd(self._finish)]

    def _hold_backups(self) -> None:
        """BackupAndRestore deletes its files as training ends. That must wait for calibration."""
        listed = self._fit.callbacks.callbacks
        self._backups = [c for c in listed if isinstance(c, keras.callbacks.BackupAndRestore)]
        listed[:] = [each for each in listed if each not in self._backups]

    def on_test_begin(self, logs: object = None) -> None:
        fit = self._fit
        from_generator = fit and fit.validation and is_generator(fit.validation[0])
        if from_generator and _private.running_fit(self.model):
            spool = Spool(fit.validation_steps)
            spooled = self._spooled(_private.validation_iterator(self.model), spool)
            self._fit = fit._replace(validation=spooled)

    @staticmethod
    def _spooled(epoch_iterator: object, spool: Spool) -> tuple[Spool, None, None]:
        """Records a generator's batches as Keras reads them, and returns them as data."""
        _private.watch_generator(epoch_iterator, spool.record)
        return spool, None, None

    def on_epoch_end(self, epoch: int, logs: object = None) -> None:
        self._epochs += 1
        if self._every and (epoch + 1) % self._every == 0:
            self._calibrate()

    def _batches(self) -> dict[str, Batches]:
        fit, model = self._fit, self.model
        size = batch_size_for(model, fit.batch_size, at_least=True)
        # Keras carries a stream on from one epoch to the next, and shuffles arrays anew.
        epoch = fit.steps if is_stream(fit.training[0]) else None
        steps = epoch and epoch * max(self._epochs, 1)
        read = partial(Batches, model, batch_size=size, preprocessed=True)
        found = {"training": read(fit.training, steps=steps, epoch=epoch, names=self._names)}
        if fit.validation:
            steps = fit.validation_steps if is_stream(fit.validation[0]) else None
            names = self._names.copy()
            found["validation"] = read(fit.validation, steps=steps, once=True, names=names)
        return found

    def _calibrate(self) -> bool:
        """Calibrates, and returns whether that worked.

        It only warns of a failure, since an error here would end the user's program and its
        training.
        """
        verbose = self.params.get("verbose", 0)
        try:
            with together(self.model) as workers, backend.undisturbed(self.model):
                data, shown = self._batches(), 1 if verbose == "auto" else verbose
                training, validation = data["training"], data.get("validation")
                calibration.run(self.model, workers, training, validation, shown)
        except Warning:
            raise
        except Exception as error:
            warn(
                "Calibration failed, so these weights have no error bars. The training is kept. "
                "Mend the cause, and call keras_nnip.calibrate(model, x, y). The cause: "
                f"{type(error).__name__}: {error}"
            )
            return False
        by_name = calibrate.reports(self.model)
        self._history[self._epochs - 1] = {
            key if len(by_name) == 1 else f"{key}_{name}": value
            for name, report in by_name.items()
            for key, value in _figures(report).items()
        }
        for name, report in by_name.items() if verbose else ():
            print(report if len(by_name) == 1 else f"{name}:\n{report}")
        return True

    def _finish(self) -> None:
        try:
            worked = self._calibrate()
        finally:
            self._fit = None
        for backup in self._backups if worked else ():
            backup.on_train_end()
        for key in next(iter(self._history.values()), ()):
            column = [self._history.get(i, {}).get(key, math.nan) for i in range(self._epochs)]
            self.model.history.history[key] = column
