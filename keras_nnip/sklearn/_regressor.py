"""`Regressor`."""

from typing import Any

import keras
import numpy as np
from sklearn.base import RegressorMixin
from sklearn.utils import check_array

from keras_nnip._core.names import columns_of, is_frame, order
from keras_nnip._data import frames
from keras_nnip._data.naming import require_plain_rows
from keras_nnip.sklearn._estimator import Estimator, Part, checked_weights, to_numpy


class Regressor(RegressorMixin, Estimator):
    """Holds out validation rows, trains a network on the rest, and calibrates a head on both.

    All its answers come from `predictive()`, so `predict` may differ from the network's own output.

    Args:
        model: A function `(X, y, **model_kwargs)` that returns a new, compiled network. It gets the
            training rows, with `y` of shape `(rows, outputs)`.
        model_kwargs: For `model`.
        fit_kwargs: For the network's `fit`, which gets the validation rows too. It is silent
            unless they set `verbose`.
        head_kwargs: For `SparseGPHead`, such as `bounds`.
        validation_fraction: The share of the rows to hold out, unless `fit` gets `X_val`.
        shuffle: With False it holds out the last rows, as for a series in time order.
        random_state: Seeds the choice of those rows, but not Keras.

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

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        X_val: Any = None,
        y_val: Any = None,
        **fit_kwargs: Any,
    ) -> "Regressor":
        """Starts afresh. Other keyword arguments join the estimator's `fit_kwargs`.

        `X_val` and `y_val` are your own validation rows, such as later ones or those of other
        groups. With them, all of `X` trains the network.
        """
        with self._afresh():
            require_plain_rows(X, y, sample_weight)
            self._targets = list(map(str, columns_of(y))) if is_frame(y) else None
            rows, y = self._validated(X, y, multi_output=True, y_numeric=True)
            self._row_shape = y.shape[1:]
            whole = Part(rows, self._as_fitted(y), checked_weights(sample_weight, len(y)))
            train, rest = self._parts(whole, np.zeros(len(y), int), X_val, y_val)
            self._fit(X, train, rest, self._fit_options(fit_kwargs))
        return self

    def _as_fitted(self, y: Any) -> np.ndarray:
        if is_frame(y) and self._targets:
            y = frames.matrix(y, order(columns_of(y), self._targets, "targets' frame"))
        y = check_array(y, ensure_2d=False, dtype=np.float64, input_name="y")
        return y.reshape(len(y), -1)

    def _target_names(self) -> list[Any] | None:
        return self._targets

    def _as_trained(self, network: keras.Model, y: np.ndarray, outputs: int) -> np.ndarray:
        if outputs != y.shape[1]:
            raise ValueError(
                f"The network has {outputs} outputs, and y has {y.shape[1]} columns. End it in "
                "Dense(y.shape[1])."
            )
        return y

    def _like_y(self, values: Any) -> np.ndarray:
        return to_numpy(values).reshape(-1, *self._row_shape)

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """The mean of a new target; with `return_std`, that and its sd."""
        predictive = self._distribution(X).predictive()
        mean = self._like_y(predictive.mean())
        return (mean, self._like_y(predictive.stddev())) if return_std else mean

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The R² of `predict`."""
        require_plain_rows(X, y, sample_weight)
        return super().score(X, self._as_fitted(y), sample_weight)

    def predict_interval(
        self,
        X: Any,
        level: float = 0.9,
        *,
        side: str = "both",
        groups: Any = None,
        simultaneous: bool = False,
    ) -> tuple[np.ndarray, np.ndarray]:
        """`(low, high)`, each shaped like `predict`'s result. See `PredictiveNormal.interval`."""
        dist = self._distribution(X)
        low, high = dist.interval(level, side=side, groups=groups, simultaneous=simultaneous)
        return self._like_y(low), self._like_y(high)
