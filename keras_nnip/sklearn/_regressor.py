"""`Regressor`."""

from typing import Any

import keras
import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import RegressorMixin
from sklearn.utils import Tags, check_array

from keras_nnip._core.names import columns_of, is_frame, order
from keras_nnip._core.types import Array
from keras_nnip._data import frames
from keras_nnip._data.naming import require_plain_rows
from keras_nnip.sklearn._estimator import Estimator, Matrix


class Regressor(RegressorMixin, Estimator):
    """Holds out validation rows, trains a network on the rest, and calibrates a head on both.

    All its answers come from `predictive()`, so `predict` may differ from the network's own output.

    Args:
        model: A function `(X, y, **model_kwargs)` that returns a new, compiled network. It gets the
            training rows, with `y` of shape `(rows, outputs)`.
        model_kwargs: Keyword arguments for `model`.
        fit_kwargs: Keyword arguments for the network's `fit`, which gets the validation rows too.
            It is silent unless they set `verbose`.
        head_kwargs: Keyword arguments for `SparseGPHead`, such as `bounds`.
        validation_fraction: The share of the rows to hold out, unless `fit` gets `X_val`.
        shuffle: With False it holds out the last rows, as for a series in time order.
        random_state: Seeds the choice of the validation rows, but not Keras.

    Attributes:
        model_: The calibrated Keras model, for `report`, `audit`, `export` and the rest.
        history_: The losses and metrics of each epoch.

    >>> def network(X, y):
    ...     dense = keras.layers.Dense
    ...     model = keras.Sequential([keras.Input(X.shape[1:]), dense(8, "relu"), dense(1)])
    ...     model.compile("adam", "mse")
    ...     return model
    >>> mean, sd = Regressor(network).fit(x, y).predict(x, return_std=True)
    >>> sd.shape
    (200,)
    """

    _targets: list[str] | None = None  # the columns of y, if that was a frame

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def _note_targets(self, given: ArrayLike, y: np.ndarray) -> None:
        self._targets = list(map(str, columns_of(given))) if is_frame(given) else None
        self._row_shape = y.shape[1:]

    def _as_fitted(self, y: ArrayLike) -> np.ndarray:
        if is_frame(y) and self._targets:
            y = frames.matrix(y, order(columns_of(y), self._targets, "targets' frame"))
        values = check_array(y, ensure_2d=False, dtype=np.float64, input_name="y")
        return values.reshape(len(values), -1)

    def _target_names(self) -> list[str] | None:
        return self._targets

    def _as_trained(self, network: keras.Model, y: np.ndarray, outputs: int) -> np.ndarray:
        if outputs != y.shape[1]:
            raise ValueError(
                f"The network has {outputs} outputs, and y has {y.shape[1]} columns. End it in "
                "Dense(y.shape[1])."
            )
        return y

    def _like_y(self, values: Array) -> np.ndarray:
        return np.asarray(values, float).reshape(-1, *self._row_shape)

    def predict(self, X: Matrix, return_std: bool = False) -> Any:
        """The mean of a new target. With `return_std`, a pair of that mean and its sd."""
        predictive = self._distribution(X).predictive()
        mean = self._like_y(predictive.mean())
        return (mean, self._like_y(predictive.stddev())) if return_std else mean

    def score(self, X: Matrix, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """The R² of `predict`."""
        require_plain_rows(X, y, sample_weight)
        return super().score(X, self._as_fitted(y), sample_weight)

    def predict_interval(
        self,
        X: Matrix,
        level: float = 0.9,
        *,
        side: str = "both",
        groups: ArrayLike | None = None,
        simultaneous: bool = False,
    ) -> tuple[np.ndarray, np.ndarray]:
        """`(low, high)`, each shaped like `predict`'s result. See `PredictiveNormal.interval`."""
        dist = self._distribution(X)
        low, high = dist.interval(level, side=side, groups=groups, simultaneous=simultaneous)
        return self._like_y(low), self._like_y(high)
