"""Calibration as part of `fit`."""

import math
from collections.abc import Callable
from typing import Any

import keras

from keras_nnip import _private
from keras_nnip._api import calibrate, calibration
from keras_nnip._backend import backend
from keras_nnip._data.batches import Batches, is_generator, is_stream
from keras_nnip._data.models import batch_size_for, forget_traces
from keras_nnip._data.spool import Spool
from keras_nnip._data.workers import together
from keras_nnip._layer.checks import check_count
from keras_nnip._layer.report import Report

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


class _Last(keras.callbacks.Callback):
    """Goes to the end of the list, to run after EarlyStopping has restored the best weights."""

    def __init__(self, finish: Callable[[], None]) -> None:
        super().__init__()
        self.finish = finish

    def on_train_end(self, logs: Any = None) -> None:
        self.finish()


class UncertaintyCallback(keras.callbacks.Callback):
    """Calibrates every head when `fit` ends, on its own training and validation data.

    The report's figures go into the `History`, with NaN for the epochs that had no calibration.

    Args:
        every: Also calibrate after each so many epochs, for checkpoints that have error bars.

    >>> history = calibrated_model.fit(x, y, epochs=2, verbose=0, callbacks=[UncertaintyCallback()])
    >>> history.history["gp_rows"]
    [nan, 200]
    """

    def __init__(self, *, every: int | None = None) -> None:
        super().__init__()
        self._every = check_count("every", every)
        self._fit: Any = None
        self._epochs = 0
        self._history: dict[int, dict[str, float]] = {}

    def on_train_begin(self, logs: Any = None) -> None:
        forget_traces(self.model)
        fit = _private.running_fit(self.model)
        if fit is None:
            raise RuntimeError(
                "UncertaintyCallback works only inside model.fit. After a training loop of your "
                "own, call keras_nnip.calibrate(model, x, y)."
            )
        fit.callbacks[:] = [c for c in fit.callbacks if not isinstance(c, _Last)]
        fit.callbacks.append(_Last(self._finish))
        if is_generator(fit.training[0]):
            spool = Spool(fit.steps and fit.steps * self.params["epochs"], fit.steps)
            fit = fit._replace(training=self._spooled(fit.epoch_iterator, spool))
        self._fit, self._epochs, self._history = fit, 0, {}

    def on_test_begin(self, logs: Any = None) -> None:
        fit = self._fit
        if (
            fit
            and fit.validation
            and is_generator(fit.validation[0])
            and _private.running_fit(self.model)
        ):
            spool = Spool(fit.validation_steps)
            spooled = self._spooled(_private.validation_iterator(self.model), spool)
            self._fit = fit._replace(validation=spooled)

    @staticmethod
    def _spooled(epoch_iterator: Any, spool: Spool) -> tuple[Spool, None, None]:
        _private.watch_generator(epoch_iterator, spool.record)
        return spool, None, None

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._epochs += 1
        if self._every and (epoch + 1) % self._every == 0:
            self._calibrate()

    def _calibrate(self) -> None:
        fit, verbose = self._fit, self.params.get("verbose", 0)
        size = batch_size_for(self.model, fit.batch_size, at_least=True)
        with together(self.model) as workers, backend.undisturbed(self.model):
            # Keras carries a stream on from one epoch to the next, and shuffles arrays anew.
            epoch = fit.steps if is_stream(fit.training[0]) else None
            steps = epoch and epoch * max(self._epochs, 1)
            training = Batches(
                self.model, fit.training, size, steps, epoch=epoch, preprocessed=True
            )
            validation = None
            if fit.validation:
                steps = fit.validation_steps if is_stream(fit.validation[0]) else None
                validation = Batches(
                    self.model, fit.validation, size, steps, once=True, preprocessed=True
                )
            calibration.run(
                self.model, workers, training, validation, 1 if verbose == "auto" else verbose
            )
        by_name = calibrate.reports(self.model)
        self._history[self._epochs - 1] = {
            key if len(by_name) == 1 else f"{key}_{name}": value
            for name, report in by_name.items()
            for key, value in _figures(report).items()
        }
        for name, report in by_name.items() if verbose else ():
            print(report if len(by_name) == 1 else f"{name}:\n{report}")

    def _finish(self) -> None:
        try:
            self._calibrate()
        finally:
            self._fit = None
        for key in self._history[self._epochs - 1]:
            column = [self._history.get(i, {}).get(key, math.nan) for i in range(self._epochs)]
            self.model.history.history[key] = column
