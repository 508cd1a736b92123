"""`Classifier`."""

from typing import Any

import keras
import numpy as np
from scipy import special
from sklearn.base import ClassifierMixin
from sklearn.utils import column_or_1d
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets

from keras_nnip._data.models import heads_of
from keras_nnip.sklearn._estimator import Estimator, to_numpy


class Classifier(ClassifierMixin, Estimator):
    """As `Regressor`, for labels of any type. The validation rows are stratified.

    `model` gets `y` one-hot, as in `keras.wrappers`, so `y.shape[1]` counts the classes. The
    network may still use a sparse loss, or one output for two classes.

    Attributes:
        classes_: The labels, in the order of the columns of `predict_proba` and `predict_set`.

    >>> def network(X, y):
    ...     layers = [keras.layers.Dense(8, "relu"), keras.layers.Dense(y.shape[1], "softmax")]
    ...     model = keras.Sequential([keras.Input(X.shape[1:]), *layers])
    ...     model.compile("adam", "categorical_crossentropy")
    ...     return model
    >>> Classifier(network).fit(x, np.where(y > 0, "up", "down")).predict_set(x).shape
    (200, 2)
    """

    def fit(self, X: Any, y: Any, sample_weight: Any = None, **fit_kwargs: Any) -> "Classifier":
        """Starts afresh. Keyword arguments join the estimator's `fit_kwargs`."""
        with self._afresh():
            rows, y = self._validated(X, y)
            check_classification_targets(y)
            self.classes_, codes = np.unique(y, return_inverse=True)
            if len(self.classes_) < 2:
                raise ValueError("y has only one class. Pass rows of at least two.")
            one_hot = keras.utils.to_categorical(codes, len(self.classes_)).astype(rows.dtype)
            if weights := {**(self.fit_kwargs or {}), **fit_kwargs}.get("class_weight"):
                # scikit-learn keys them by label, and Keras by the place in `classes_`.
                weights = compute_class_weight(weights, classes=self.classes_, y=y)
                fit_kwargs["class_weight"] = dict(enumerate(weights))
            self._fit(X, rows, one_hot, codes, sample_weight, fit_kwargs)
        return self

    def _as_trained(self, network: keras.Model, y: np.ndarray, outputs: int) -> np.ndarray:
        if outputs != y.shape[1] and (outputs, y.shape[1]) != (1, 2):
            raise ValueError(
                f"The network has {outputs} outputs, and y has {y.shape[1]} classes. `model` gets "
                'y one-hot, so end the network in Dense(y.shape[1], "softmax").'
            )
        takes_numbers = outputs == 1 or "sparse" in str(network.loss).lower()
        return y.argmax(1)[:, None] if takes_numbers else y

    def _encoded(self, y: Any) -> np.ndarray:
        labels = column_or_1d(y).tolist()
        codes = {label: code for code, label in enumerate(self.classes_.tolist())}
        if strange := [label for label in labels if label not in codes]:
            raise ValueError(
                f"y has the label {strange[0]!r}, which `fit` never saw. Drop its rows."
            )
        numbers, head = np.array([codes[label] for label in labels]), heads_of(self.model_)[0]
        multi_label = head._setup().likelihood.multi_label(head._view.outputs)
        return np.eye(len(codes))[numbers] if multi_label else numbers

    def predict_proba(self, X: Any) -> np.ndarray:
        """Each class's probability, `(rows, classes)`."""
        dist = self._distribution(X)
        logits = to_numpy(dist.predictive().logits_parameter())
        if dist._likelihood.name == "bernoulli":
            logits = special.log_expit(logits * [-1, 1] if logits.shape[1] == 1 else logits)
        return special.softmax(logits, 1)

    def predict(self, X: Any) -> np.ndarray:
        """The likeliest label."""
        likeliest = self.predict_proba(X).argmax(1)
        return self.classes_[likeliest]

    def predict_set(
        self, X: Any, level: float = 0.9, *, groups: Any = None, by_class: bool = False
    ) -> np.ndarray:
        """Booleans `(rows, classes)`. See `PredictiveNormal.prediction_set`."""
        dist = self._distribution(X)
        return np.asarray(dist.prediction_set(level, groups=groups, by_class=by_class))
