"""What the two estimators share: hold out rows, train, attach and calibrate."""

import copy
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import keras
import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from sklearn.base import BaseEstimator, is_classifier
from sklearn.utils import Tags, check_array, check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from keras_nnip import _private
from keras_nnip._api.attach import attach
from keras_nnip._api.calibrate import calibrate
from keras_nnip._api.conformalize import conformalize
from keras_nnip._api.predict import predict
from keras_nnip._core.names import columns_of, is_frame, order
from keras_nnip._data import frames
from keras_nnip._data.models import heads_of, require_model
from keras_nnip._data.naming import Names, as_inputs, require_plain_rows
from keras_nnip._layer.distribution import PredictiveNormal
from keras_nnip._layer.head import SparseGPHead
from keras_nnip._layer.state import commit
from keras_nnip.sklearn._pickling import Pickled

Matrix: TypeAlias = ArrayLike | sparse.spmatrix  # A frame is `ArrayLike` too.
Self = TypeVar("Self", bound="Estimator")


class Part(NamedTuple):
    """Training or validation rows. `y` is as the `model` function takes it."""

    X: np.ndarray
    y: np.ndarray
    weight: np.ndarray | None = None

    def take(self, rows: np.ndarray) -> "Part":
        return Part._make(None if each is None else each[rows] for each in self)


def _checked_weights(given: ArrayLike | None, rows: int) -> np.ndarray | None:
    if given is None:
        return None
    weights = check_array(given, ensure_2d=False, input_name="sample_weight")
    if weights.shape != (rows,) or (weights < 0).any() or not weights.any():
        raise ValueError(
            f"`sample_weight` must have a weight for each of the {rows:,} rows: none negative, "
            f"and not all zero. Got shape {weights.shape}."
        )
    return weights.astype(float)


class Estimator(BaseEstimator):
    def __init__(
        self,
        model: Callable[..., keras.Model],
        *,
        model_kwargs: Mapping[str, object] | None = None,
        fit_kwargs: Mapping[str, object] | None = None,
        head_kwargs: Mapping[str, Any] | None = None,
        validation_fraction: float = 0.15,
        shuffle: bool = True,
        random_state: int | np.random.RandomState | None = None,
    ) -> None:
        self.model = model
        self.model_kwargs = model_kwargs
        self.fit_kwargs = fit_kwargs
        self.head_kwargs = head_kwargs
        self.validation_fraction = validation_fraction
        self.shuffle = shuffle
        self.random_state = random_state

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.input_tags.three_d_array = True
        tags.non_deterministic = True  # Keras' random numbers are global, and not ours to seed
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def __getstate__(self) -> dict[str, object]:
        state = dict(super().__getstate__())
        return state | ({"model_": Pickled(self.model_)} if "model_" in state else {})

    def __setstate__(self, state: dict[str, object]) -> None:
        super().__setstate__(state)
        if isinstance(kept := state.get("model_"), Pickled):  # `copy.copy` does not unpickle it.
            self.model_ = kept.model
        if "model_" in state and "_columns" not in state:  # a pickle of format 2 or 3
            self._columns = Names.of(self.model_).columns
            self._name_the_head()

    def fit(
        self: Self,
        X: Matrix,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        *,
        X_val: Matrix | None = None,
        y_val: ArrayLike | None = None,
        **fit_kwargs: object,
    ) -> Self:
        """Trains and calibrates a new network. Other keyword arguments join `fit_kwargs`.

        `X_val` and `y_val` are your own validation rows, such as later ones or those of other
        groups. With them, all of `X` trains the network. A `fit` that fails leaves the estimator
        as it was.
        """
        before = dict(vars(self))
        try:
            require_plain_rows(X, y, sample_weight)
            self._columns = list(map(str, columns_of(X))) if is_frame(X) else None
            of_y = {} if is_classifier(self) else {"multi_output": True, "y_numeric": True}
            # X keeps its dtype, since float32 would round large ids.
            rows, targets = validate_data(self, X, y, accept_sparse="csr", allow_nd=True, **of_y)
            rows = rows.toarray() if sparse.issparse(rows) else rows
            self._note_targets(y, targets)
            whole = Part(rows, self._as_fitted(targets), _checked_weights(sample_weight, len(rows)))
            options = self._fit_options(fit_kwargs)
            train, rest = self._parts(whole, X_val, y_val, options)
            self._fit(X, train, rest, options)
        except BaseException:
            self.__dict__ = before
            raise
        return self

    def _validated(self, X: Matrix) -> np.ndarray:
        require_plain_rows(X)
        if is_frame(X) and self._columns:
            # scikit-learn would refuse another order or spelling.
            labels = getattr(self, "feature_names_in_", range(len(self._columns)))
            X = frames.like(X, frames.matrix(X, order(columns_of(X), self._columns)), list(labels))
        rows = validate_data(self, X, accept_sparse="csr", allow_nd=True, reset=False)
        return rows.toarray() if sparse.issparse(rows) else rows

    def _name_the_head(self) -> None:
        """Gives the head the columns' and classes' names, so that `audit` reads data as we do."""
        head = heads_of(self.model_)[0]
        targets = {"0": list(named)} if (named := self._target_names()) else {}
        names = Names(self._columns, [len(self._columns or ())], targets).notes()
        commit({head._state: head._state.packed(head._setup(), {}, head._state.notes() | names)})

    def _split(self, strata: np.ndarray) -> list[np.ndarray]:
        """The training and validation rows' indices. If shuffled, all strata are split alike."""
        rows, share = len(strata), self.validation_fraction
        if not isinstance(share, numbers.Real) or not 0 <= float(share) < 1:
            raise ValueError(f"`validation_fraction` must be from 0 to under 1. Got {share!r}.")
        queue = np.arange(rows)
        if self.shuffle:
            queue = check_random_state(self.random_state).permutation(rows)
            queue = queue[np.argsort(strata[queue], kind="stable")]
            ranks = np.concatenate([(np.arange(n) + 0.5) / n for n in np.bincount(strata)])
            queue = queue[np.argsort(ranks, kind="stable")]
        return np.split(queue, [max(rows - round(share * rows), 1)])

    def _parts(
        self, rows: Part, X_val: Matrix | None, y_val: ArrayLike | None, options: dict[str, object]
    ) -> list[Part]:
        """The training rows, and the validation rows: the user's, or else some of `rows`.

        A subclass takes out of the network's `options` those that it applies to the rows itself.
        """
        if X_val is None and y_val is None:
            strata = rows.y.argmax(1) if is_classifier(self) else np.zeros(len(rows.y), int)
            return [rows.take(chosen) for chosen in self._split(strata)]
        if X_val is None or y_val is None:
            raise ValueError("Pass both `X_val` and `y_val`, or neither.")
        require_plain_rows(X_val, y_val)
        given = Part(self._validated(X_val), self._as_fitted(y_val))
        if given.y.shape != (len(given.X), rows.y.shape[1]):
            raise ValueError(
                f"`y_val` must be like y, with an entry for each of the {len(given.X):,} rows of "
                f"`X_val`. Got shape {np.shape(y_val)}."
            )
        return [rows, given]

    def _network(self, X: np.ndarray, y: np.ndarray) -> tuple[keras.Model, int]:
        """A new network from the user's `model` function, and the width of its output."""
        if isinstance(self.model, keras.Layer) or not callable(self.model):
            raise TypeError(
                "`model` must be a function (X, y) that returns a new, compiled Keras model, so "
                f"that each fit starts afresh. Got {type(self.model).__name__}. For a network that "
                "is trained already, use keras_nnip.attach."
            )
        network = self.model(X, y, **self.model_kwargs or {})
        require_model(network)
        if not getattr(network, "compiled", False):
            raise ValueError("`model` returned a network that is not compiled. Call its `compile`.")
        outputs = network(X[:1], training=False)
        if keras.tree.is_nested(outputs) or len(outputs.shape) != 2:
            raise ValueError("The network must have one output, of shape (rows, outputs).")
        return network, outputs.shape[1]

    def _with_head(self, network: keras.Model) -> keras.Model:
        if not any(isinstance(layer, SparseGPHead) for layer in _private.all_layers(network)):
            return attach(network, **self.head_kwargs or {})
        if self.head_kwargs:
            raise ValueError("The network has its own head. Give that the `head_kwargs` instead.")
        return network

    def _fit_options(self, extra: Mapping[str, object]) -> dict[str, object]:
        options: dict[str, Any] = {"verbose": 0, **(self.fit_kwargs or {}), **extra}
        if taken := sorted({"validation_data", "validation_split"} & set(options)):
            raise ValueError(
                f"Leave out {taken[0]}. Pass `X_val` and `y_val`, or set `validation_fraction`."
            )
        # A callback keeps the model that it has served, and a parameter must not change.
        options["callbacks"] = list(map(copy.copy, options.get("callbacks") or []))
        return options

    def _fit(self, given: Matrix, train: Part, rest: Part, options: dict[str, object]) -> None:
        """Trains and calibrates. `given` is the user's X, and `rest` has the validation rows."""
        network, outputs = self._network(train.X, train.y)
        train, rest = (
            Part(as_inputs(network, X), self._as_trained(network, y, outputs), weight)
            for X, y, weight in (train, rest)
        )
        inputs, shared = train.X, dict[str, Any](sample_weight=train.weight)
        rest = rest if rest.weight is None else rest.take(rest.weight > 0)
        if len(rest.X):
            shared["validation_data"] = tuple(each for each in rest if each is not None)
        history = network.fit(inputs, train.y, **shared, **options)
        model = self._with_head(network)
        # Calibration gets a frame if the user gave one, so that the report names its columns.
        named = frames.like(given, inputs, columns_of(given)) if is_frame(given) else inputs
        calibrate(model, named, train.y, **shared)
        if heads_of(model)[0]._setup().likelihood.takes_logits != is_classifier(self):
            raise ValueError(
                f"The network's loss and last activation do not suit a {type(self).__name__}. A "
                "Classifier needs a cross-entropy loss, and a Regressor any other."
            )
        self.model_, self.history_ = model, history.history
        self._name_the_head()

    def _note_targets(self, given: ArrayLike, y: np.ndarray) -> None:
        """Keeps the classes, or the columns and shape, of the targets. `y` is `given`, checked."""
        raise NotImplementedError

    def _as_trained(self, network: keras.Model, y: np.ndarray, outputs: int) -> np.ndarray:
        """`_as_fitted` targets, as the network's loss takes them."""
        raise NotImplementedError

    def _as_fitted(self, y: ArrayLike) -> np.ndarray:
        """The user's targets, as the `model` function takes them."""
        raise NotImplementedError

    def _target_names(self) -> Sequence[object] | None:
        """The classes, or the columns of a frame of targets."""
        raise NotImplementedError

    def _encoded(self, y: ArrayLike) -> np.ndarray:
        """The user's targets, as `conformalize` takes them."""
        return self._as_fitted(y)

    def _distribution(self, X: Matrix) -> PredictiveNormal:
        check_is_fitted(self)
        dist = predict(self.model_, self._validated(X))
        dist._note_rows(X)
        return dist

    def score_samples(self, X: Matrix) -> np.ndarray:
        """`-novelty()` for each row: the higher, the more ordinary."""
        return -np.asarray(self._distribution(X).novelty(), float)[:, 0]

    def conformalize(
        self: Self, X: Matrix, y: ArrayLike | None = None, *, groups: ArrayLike | None = None
    ) -> Self:
        """`keras_nnip.conformalize`, on rows that `fit` has not seen. Returns the estimator."""
        check_is_fitted(self)
        require_plain_rows(X, y, groups)
        X, y = self._validated(X), None if y is None else self._encoded(y)
        conformalize(self.model_, X, y, groups=groups)
        return self
