"""`Classifier`."""

import numbers

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike
from scipy import special, stats
from sklearn.base import ClassifierMixin
from sklearn.utils import column_or_1d
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets

from keras_nnip._core.recipe import RECIPE
from keras_nnip._data.models import heads_of
from keras_nnip._data.naming import class_numbers, require_plain_rows
from keras_nnip.sklearn._estimator import Estimator, Matrix, Part


class Classifier(ClassifierMixin, Estimator):
    """As `Regressor`, for labels of any type. The validation rows are stratified.

    `model` gets `y` one-hot, as in `keras.wrappers`, so `y.shape[1]` counts the classes. The
    network may still use a sparse loss, or one output for two classes.

    `class_weight`, given to `fit` or in `fit_kwargs`, is "balanced" or a dict by label. It
    multiplies `sample_weight`, and the probabilities are then those of the weighted rows.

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

    def _note_targets(self, given: ArrayLike, y: np.ndarray) -> None:
        check_classification_targets(y)
        self.classes_ = np.unique(y)
        if len(self.classes_) < 2:
            raise ValueError("y has only one class. Pass rows of at least two.")

    def _parts(
        self, rows: Part, X_val: Matrix | None, y_val: ArrayLike | None, options: dict[str, object]
    ) -> list[Part]:
        if X_val is not None and rows.weight is not None and np.ptp(rows.weight):
            raise ValueError(
                "`sample_weight` does not reach the rows of `X_val`, whose unweighted mix "
                "would undo it. Weigh classes with `class_weight`, or leave out `X_val`."
            )
        parts, codes = super()._parts(rows, X_val, y_val, options), rows.y.argmax(1)
        # Keras would weigh only the training rows, and calibration would then undo that.
        if not (given := options.pop("class_weight", None)):
            return parts
        if isinstance(given, str) and given == "balanced":
            # scikit-learn 1.6 would ignore the sample weights here.
            totals = np.bincount(codes, rows.weight)
            weights = totals.mean() / np.where(totals > 0, totals, np.inf)
        else:
            weights = compute_class_weight(given, classes=self.classes_, y=self.classes_[codes])
        if not (weights >= 0).all():
            raise ValueError(f"`class_weight` must have weights from 0 up. Got {given!r}.")
        return [Part(X, y, y @ weights * (1 if own is None else own)) for X, y, own in parts]

    def _split(self, strata: np.ndarray) -> list[np.ndarray]:
        parts, sizes = super()._split(strata), np.bincount(strata)
        for name, rows in zip(("training", "validation"), parts, strict=True):
            # The rows are taken to be sorted if a random split would hardly have lacked the class.
            chance = stats.hypergeom.pmf(0, len(strata), sizes, len(rows)) * len(sizes)
            lacking = np.setdiff1d(np.flatnonzero(chance < RECIPE.common.p_value), strata[rows])
            if len(lacking) and len(rows):
                raise ValueError(
                    f"The rows seem to be sorted by class: with shuffle=False, the {name} rows "
                    f"have no {self.classes_[lacking].tolist()[0]!r}, so the probabilities would "
                    "be wrong. Use shuffle=True, or pass `X_val` and `y_val`."
                )
        return parts

    def _as_trained(self, network: keras.Model, y: np.ndarray, outputs: int) -> np.ndarray:
        if outputs != y.shape[1] and (outputs, y.shape[1]) != (1, 2):
            raise ValueError(
                f"The network has {outputs} outputs, and y has {y.shape[1]} classes. `model` gets "
                'y one-hot, so end the network in Dense(y.shape[1], "softmax").'
            )
        takes_numbers = outputs == 1 or "sparse" in str(network.loss).lower()
        return y.argmax(1)[:, None] if takes_numbers else y

    def _target_names(self) -> list[object]:
        return [
            label if isinstance(label, numbers.Real) else tf.compat.as_str_any(label)
            for label in self.classes_.tolist()
        ]

    def _numbers(self, y: ArrayLike) -> np.ndarray:
        """Each label's place in `classes_`."""
        return class_numbers(column_or_1d(y), self._target_names()).astype(int)

    def _as_fitted(self, y: ArrayLike) -> np.ndarray:
        one_hot = keras.utils.to_categorical(self._numbers(y), len(self.classes_))
        return one_hot.astype(keras.config.floatx())

    def _encoded(self, y: ArrayLike) -> np.ndarray:
        head = heads_of(self.model_)[0]
        multi_label = head._setup().likelihood.multi_label(head._view.outputs)
        return self._as_fitted(y) if multi_label else self.classes_[self._numbers(y)]

    def predict_proba(self, X: Matrix) -> np.ndarray:
        """Each class's probability, `(rows, classes)`."""
        dist = self._distribution(X)
        logits = np.asarray(dist.predictive().logits_parameter(), float)
        if dist._likelihood.name == "bernoulli":
            logits = special.log_expit(logits * [-1, 1] if logits.shape[1] == 1 else logits)
        return special.softmax(logits, 1)

    def predict(self, X: Matrix) -> np.ndarray:
        """The likeliest label."""
        likeliest = self.predict_proba(X).argmax(1)
        return self.classes_[likeliest]

    def score(self, X: Matrix, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """The accuracy of `predict`."""
        require_plain_rows(X, y, sample_weight)
        return super().score(X, y, sample_weight)

    def predict_set(
        self,
        X: Matrix,
        level: float = 0.9,
        *,
        groups: ArrayLike | None = None,
        by_class: bool = False,
    ) -> np.ndarray:
        """Booleans `(rows, classes)`. See `PredictiveNormal.prediction_set`."""
        dist = self._distribution(X)
        return np.asarray(dist.prediction_set(level, groups=groups, by_class=by_class))
