"""What a model with a head returns.

It holds only the mean. Each method asks its source (`evaluation.py`) for the part that it needs.
"""

import operator
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp
from numpy.typing import ArrayLike, DTypeLike
from scipy import special

from keras_nnip import _private
from keras_nnip._backend import backend
from keras_nnip._classes.logits import temper
from keras_nnip._conformal import decisions, intervals
from keras_nnip._conformal.decisions import CALIBRATE_AGAIN
from keras_nnip._conformal.estimates import Estimates
from keras_nnip._conformal.groups import keys_for_rows
from keras_nnip._conformal.guarantees import Conformal
from keras_nnip._conformal.lookup import Condition, either, folded, holds, is_present
from keras_nnip._conformal.nonconformity import class_logits
from keras_nnip._core import names
from keras_nnip._core.distributions import align, take
from keras_nnip._core.layout import Layout
from keras_nnip._core.rounding import rounding_error
from keras_nnip._core.types import Array, Distribution
from keras_nnip._format.packing import packing
from keras_nnip._inference.prediction import PARTS, Part
from keras_nnip._layer.checks import check_share
from keras_nnip._layer.evaluation import TABLES, Batched, Computed, Evaluation, Source
from keras_nnip._layer.state import Vectors
from keras_nnip._layer.status import Status, require_ready, warn_of_training_loss
from keras_nnip._layer.total import TOTAL_TABLES, Total, checked_weights
from keras_nnip._likelihoods import LIKELIHOODS
from keras_nnip._likelihoods.classifier import Classifier, odds_against
from keras_nnip._likelihoods.protocol import Likelihood
from keras_nnip._predictive.correlation import multivariate_normal, sd_of_sum

_NO_TEMPERATURE = 1e-15  # In a LiteRT file, a product with 0 is only tiny.


class PredictiveNormal(tfp.distributions.Normal, backend.tensor_like):  # type: ignore[name-defined]
    """A Normal over a new target, or over a classifier's logits, of batch shape `(..., outputs)`.

    `mean()` is the network's prediction. `stddev()` is the error of that prediction, so it includes
    the gap to `predictive()`'s centre. It raises if the calibration is stale or missing.

    Wherever a tensor is wanted it acts as the network's own output. It is a snapshot: later calls
    on the model do not change it. `sample` and `log_prob` treat rows and outputs as independent;
    `multivariate`, `total` and `joint` do not.
    Get one from `model(x)` or `predict`; its constructor is private.

    >>> dist = calibrated_model(x)
    >>> low, high = dist.quantile(0.025), dist.quantile(0.975)
    >>> bool(tf.reduce_all(dist.epistemic_variance() <= dist.variance()))
    True
    """

    # Keeps Keras from converting the distribution before a loss sees it.
    is_tensor_like = True
    _own: object = None  # the network's native output, if that has a gradient
    _indexes: tuple[object, ...] = ()  # its rows' pandas indexes, which `groups` must agree with

    def __init__(
        self,
        loc: tf.Tensor,
        network_output: tf.Tensor,
        spread: Source | dict[str, Any],
        kind: str,
        sizes: tuple[Any, ...],
        picked: tf.Tensor | None = None,
        name: str = "PredictiveNormal",
    ) -> None:
        # TFP rebuilds it at a graph's edge from the attributes that have these arguments' names.
        source = Computed(**spread) if isinstance(spread, dict) else spread
        self.__dict__.update(_loc=loc, _network_output=network_output, _source=source)
        self.__dict__.update(_kind=kind, _sizes=tuple(sizes), _picked=picked, _slice_of=None)
        # Not Normal's constructor, which would need the scale now.
        tfp.distributions.Distribution.__init__(
            self, loc.dtype, tfp.distributions.FULLY_REPARAMETERIZED, False, True, {}, name=name
        )

    @classmethod
    def _of(cls, evaluation: Evaluation) -> "PredictiveNormal":
        output, mean, setup = evaluation.reading.output, evaluation.reading.mean, evaluation.setup
        widened = output if output.dtype == mean.dtype else tf.cast(output, mean.dtype)
        dist = cls(mean, widened, evaluation, setup.likelihood.name, setup.layout)
        _private.copy_annotations(output, dist, logits=widened is output)
        return dist

    @property
    def _spread(self) -> dict[str, Any]:
        """The fields of `Computed`, for a graph's edge or a pickle. It computes every part."""
        parts = {name: self._unchecked_part(name) for name in (*PARTS, "row")}
        tables = {name: self._source.table(name) for name in TABLES}
        return {"parts": parts, "tables": tables, "status": self._source.status}

    @property
    def _followed(self) -> Any:
        """The network's output, if it has a gradient that TensorFlow's copy lacks."""
        if self._slice_of is None:
            return self._own
        whole, change = self._slice_of
        if (output := whole._followed) is None:
            return None
        places = change(tf.reshape(tf.range(tf.size(whole.loc)), whole.shape))
        return keras.ops.take(output, backend.from_tf(places))

    @property
    def _native(self) -> Any:
        """The network's output, as a tensor of its backend."""
        output = self._followed
        return backend.from_tf(self._network_output) if output is None else output

    @property
    def _likelihood(self) -> Likelihood:
        return LIKELIHOODS[self._kind]

    @property
    def _layout(self) -> Layout:
        return Layout(*self._sizes)

    @property
    def _multi_label(self) -> bool:
        return self._likelihood.multi_label(self._layout.outputs)

    @property
    def _widest_promise(self) -> str:
        """The `side` that exports serve and `audit` judges. Censored targets leave only "lower"."""
        all_sides = holds(Conformal.has_all_sides, self._table("conformal"))
        return "lower" if all_sides is False else "both"

    @property
    def _outputs(self) -> tf.Tensor:
        """Which of the network's outputs each entry is. It broadcasts against `mean()`."""
        return tf.range(self._layout.outputs) if self._picked is None else self._picked

    def _whole(self, value: tf.Tensor) -> tf.Tensor:
        """`value`, broadcast to the mean's shape."""
        if value.shape.rank == self.loc.shape.rank and value.shape[-1:] == self.loc.shape[-1:]:
            return value
        return value + tf.zeros_like(self.loc, value.dtype)

    @tf.autograph.experimental.do_not_convert
    def _part(self, name: str) -> Part:
        """One part of the error bars. It raises if the head is uncalibrated or stale."""
        require_ready(self._source.status_when_asked())
        return self._unchecked_part(name)

    def _note_rows(self, x: object) -> None:
        self.__dict__["_indexes"] = tuple(names.indexes_of(keras.tree.flatten(x)))

    def _if_ready(self, value: tf.Tensor) -> tf.Tensor:
        """`value`, or NaN if the head has no error bars."""
        ready = self._source.status == int(Status.READY)
        return value if tf.get_static_value(ready) else tf.where(ready, value, np.nan)

    def _unchecked_part(self, name: str) -> Part:
        if self._slice_of is None:
            return self._source.part(name)
        whole, change = self._slice_of
        return {key: change(whole._whole(v)) for key, v in whole._unchecked_part(name).items()}

    def _table(self, name: str) -> Any:
        """One of the head's blocks, unpacked; for "bounds", the least and greatest targets."""
        if name == "bounds":
            bounds = self._source.table(name)
            return tf.unstack(bounds) if tf.is_symbolic_tensor(bounds) else bounds.numpy()
        return packing(name, self._layout, self._likelihood).table(self._source.table(name))

    @classmethod
    def _parameter_properties(
        cls, dtype: tf.DType, num_classes: int | None = None
    ) -> dict[str, object]:
        return tfp.distributions.Normal.parameter_properties(dtype)

    def _parameter_control_dependencies(self, is_init: bool) -> list[tf.Operation]:
        return []

    @property
    def parameters(self) -> dict[str, object]:
        """The arguments of the plain Normal that has this mean and standard deviation."""
        rest = {"validate_args": False, "allow_nan_stats": True, "name": self.name}
        return {"loc": self.loc, "scale": self.scale, **rest}

    def copy(self, **overrides: object) -> Distribution:
        """A copy of this distribution. Given other `parameters`, it is a plain Normal."""
        if overrides:
            return tfp.distributions.Normal(**self.parameters | overrides)
        return self._with(lambda value: value)

    @property
    def scale(self) -> tf.Tensor:
        """The standard deviation."""
        return self._stddev()

    def epistemic_variance(self) -> tf.Tensor:
        """The part of the variance that is the network's own squared error, and not noise."""
        return self._whole(self._part("normal")["epistemic"])

    def noise_variance(self) -> tf.Tensor:
        """The part of the variance that more data would not remove. It is 0 for a classifier."""
        return self._whole(self._part("normal")["noise"])

    def novelty(self) -> tf.Tensor:
        """How unlike the training rows each row is, from 0 to 1."""
        return self._whole(self._part("novelty")["novelty"])

    @tf.autograph.experimental.do_not_convert
    def probs(self) -> tf.Tensor:
        """A classifier's probabilities, which are those of `predictive()`.

        They have the rates of the rows that calibration was given, also after Keras'
        `class_weight`. So the likeliest class may differ from that of `mean()`.
        """
        likelihood, logits = self._classifier("probs"), self._part("predictive")["logits"]
        if self._had_labels() is True:
            return likelihood.probs(logits)
        # A head that knows nothing of its doubt has a temperature, and only softens the logits.
        normal = self._part("normal")
        softened = temper(self.loc, normal["epistemic"], normal["temperature"] + _NO_TEMPERATURE)
        return likelihood.probs(tf.where(normal["temperature"] > _NO_TEMPERATURE, softened, logits))

    def _had_labels(self) -> Condition:
        return holds(Estimates.had_labels, self._table("estimates"))

    @tf.autograph.experimental.do_not_convert
    def probability_interval(self, level: float = 0.9) -> tuple[tf.Tensor, tf.Tensor]:
        """`(low, high)` around `probs()`, which hold the true probability in about a share `level`.

        They narrow with more training rows, and widen away from them. This is an estimate: labels
        cannot show a row's true probability, so `conformalize` does not guarantee it.

        >>> model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(8, "relu")])
        >>> model.add(SparseGPHead(1, likelihood="bernoulli", num_points=16))
        >>> _ = calibrate(model, x, y > 0)
        >>> low, high = model(x).probability_interval(0.9)
        >>> bool(tf.reduce_all((low <= model(x).probs()) & (model(x).probs() <= high)))
        True
        """
        likelihood = self._classifier("probability_interval")
        level = check_share("level", level, 0.9)
        if self._slice_of is not None:
            whole, change = self._slice_of
            low, high = whole.probability_interval(level)
            return change(low), change(high)
        normal, probs = self._part("normal"), self.probs()
        if (had_labels := self._had_labels()) is False:
            raise RuntimeError(
                f"`probability_interval` needs a fit to varied labels, {CALIBRATE_AGAIN}"
            )
        log_odds = likelihood.log_odds(self._part("predictive")["logits"])
        reach = float(special.ndtri((1 + level) / 2)) * tf.sqrt(normal["function"])
        reach = either(had_labels, reach, tf.constant(np.inf, reach.dtype))
        low, high = tf.sigmoid(log_odds - reach), tf.sigmoid(log_odds + reach)
        return tf.minimum(low, probs), tf.maximum(high, probs)

    def predictive(self) -> Distribution:
        """Our best TFP distribution of the target. Its mean may differ from `mean()`."""
        parameters = self._part("predictive").items()
        return self._likelihood.predictive(**{name: self._whole(p) for name, p in parameters})

    @tf.autograph.experimental.do_not_convert
    def interval(
        self,
        level: float = 0.9,
        *,
        side: str = "both",
        groups: ArrayLike | None = None,
        simultaneous: bool = False,
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """`(low, high)`, each shaped like `mean()`, which hold a share `level` of the targets.

        It is the central interval of `predictive()`: an estimate, until `conformalize` makes it a
        guarantee or `track` adjusts it. Both ends belong to it. They are rounded outward, so
        compare them with your targets as those are, in any dtype.

        Args:
            level: Between 0 and 1.
            side: With "upper" only `high` limits the target, and with "lower" only `low`. The other
                end is the bound, or infinite. Censored targets can guarantee only "lower".
            groups: A label for each row, as given to `conformalize` or `track`, for the level in
                each group.
            simultaneous: With True, `level` is the chance that all of a row's outputs and unmasked
                positions lie inside at once, as for a band around a forecast's whole path.

        >>> low, high = calibrated_model(x).interval(0.9)
        >>> bool(tf.reduce_all(low < high))
        True
        """
        self._require_regression("interval")
        level = check_share("level", level, 0.9)
        request = intervals.Request(level, side, keys_for_rows(groups, self.loc, self._indexes))
        outputs = np.arange(self._layout.outputs) if self._picked is None else self._picked
        positions = self._positions() if simultaneous else None
        return intervals.interval(self.predictive(), self._table, request, outputs, positions)

    def _positions(self) -> tf.Tensor | np.float64:
        """How many unmasked steps or pixels each entry's row has, and at least 1."""
        row = self._part("row")
        return tf.maximum(tf.cast(row["positions"], tf.float64), 1) if row else np.float64(1)

    @tf.autograph.experimental.do_not_convert
    def prediction_set(
        self,
        level: float = 0.9,
        *,
        groups: ArrayLike | None = None,
        by_class: bool = False,
        allow_empty: bool = True,
    ) -> tf.Tensor:
        """Booleans `[..., classes]`: sets that hold the true class in a share `level` of the rows.

        That is an estimate, until `conformalize` makes it a guarantee. A set has every class whose
        probability passes a threshold, so it may be empty. One sigmoid gives two classes.

        For a multi-label model, a set holds a share `level` of its row's true labels, on average
        over the rows that have any. With an output for each pixel, a row is an image.

        Args:
            level: Between 0 and 1.
            groups: A label for each row, as given to `conformalize`, for the level in each group.
            by_class: After `conformalize`, keeps the level for each true class or label.
            allow_empty: With False, an empty set gets the likeliest class. Coverage only rises.

        >>> model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(8, "relu")])
        >>> model.add(SparseGPHead(3, likelihood="categorical", num_points=16))
        >>> _ = calibrate(model, x)
        >>> model(x).prediction_set(0.9).shape
        TensorShape([200, 3])
        """
        level, (_, logits) = check_share("level", level, 0.9), self._logits("prediction_set")
        keys = keys_for_rows(groups, logits, self._indexes)
        if self._multi_label:
            decisions.warn_of_unscored_labels(self._table)
            scores, likeliest = -logits, partial(self._likeliest_labels, level)
        else:
            scores = odds_against(logits)
            likeliest = partial(decisions.likeliest_classes, logits, level)
        sets = decisions.prediction_set(scores, likeliest, self._table, level, keys, by_class)
        return sets if allow_empty else decisions.never_empty(sets, logits)

    def _likeliest_labels(self, level: float) -> tf.Tensor:
        """The likeliest labels of each whole row, of which a slice then takes its part."""
        if self._slice_of is not None:
            whole, change = self._slice_of
            return change(whole._likeliest_labels(level))
        counted = row["positions"] > 0 if (row := self._part("row")) else True
        return decisions.likeliest_labels(self._part("predictive")["logits"], counted, level)

    @tf.autograph.experimental.do_not_convert
    def accept(self, error: float = 0.05) -> tf.Tensor:
        """Booleans `[...]`: the rows on which to trust the network's own class.

        With 90% confidence, the long-run error among such rows is at most `error`. It needs
        `conformalize`, and accepts no row if the held-out ones cannot show so low an error. It
        accepts none on which `probs()` says that the network is more likely wrong than right.

        >>> model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(8, "relu")])
        >>> model.add(SparseGPHead(3, likelihood="categorical", num_points=16))
        >>> _ = calibrate(model, x[:100])
        >>> _ = conformalize(model, x[100:], np.argmax(model(x[100:]), 1))
        >>> model(x).accept(0.05).shape
        TensorShape([200])
        """
        if self._multi_label:
            raise ValueError(
                "`accept` needs one class a row, and this model is multi-label. Use "
                "`select` or `prediction_set`."
            )
        error, (own, logits) = check_share("error", error, 0.05), self._logits("accept")
        return decisions.accept(tf.argmax(own, -1), logits, self._table("conformal"), error)

    @tf.autograph.experimental.do_not_convert
    def select(self, precision: float) -> tf.Tensor:
        """Booleans `[..., classes]`: the rows that can be treated as having each class.

        For each class, with 90% confidence, at least a share `precision` of the rows marked for it
        have it, in the long run. It marks as many as it safely can, so a row may be marked for
        several classes, or for none. It needs `conformalize`, and serves up to 128 classes.

        >>> model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(8, "relu")])
        >>> model.add(SparseGPHead(1, likelihood="bernoulli", num_points=16))
        >>> _ = calibrate(model, x[:100], x[:100, 0] > 0)
        >>> _ = conformalize(model, x[100:], x[100:, 0] > 0)
        >>> model(x).select(0.7).shape
        TensorShape([200, 2])
        """
        precision, (_, logits) = check_share("precision", precision, 0.8), self._logits("select")
        odds = -logits if self._multi_label else odds_against(logits)
        return decisions.select(odds, self._table("conformal"), precision)

    @tf.autograph.experimental.do_not_convert
    def p_value(self) -> tf.Tensor:
        """`(1 + held-out rows at least as novel) / (n + 1)`, shaped like `novelty()`.

        After `conformalize`, flagging `p_value() <= a` flags at most a share `a` of ordinary rows,
        on average. Before, it is an estimate from the rows of the calibration. It is 0 for a row
        on which the network gives NaN.

        >>> float(calibrated_model(x[:1] + 50).p_value()[0, 0]) < 0.01
        True
        """
        found = decisions.p_value(self._part("novelty")["novelty"], self._table)
        return self._whole(found if tf.executing_eagerly() else self._if_ready(found))

    @tf.autograph.experimental.do_not_convert
    def multivariate(self) -> Distribution:
        """A multivariate Normal over the last axis, with the correlation of the outputs' errors.

        Its means and variances are this distribution's. It treats rows as independent.

        >>> calibrated_model(x).multivariate().event_shape
        TensorShape([1])
        """
        sd, loadings = self.stddev(), self._loadings("multivariate")
        return multivariate_normal(self.loc, sd, loadings)

    @tf.autograph.experimental.do_not_convert
    def total(self, weights: ArrayLike | tf.Tensor | None = None) -> Total:
        """A Normal around the network's weighted sum over the last axis, with an `interval`.

        It is one output wide, counts the outputs' correlation, and ignores `bounds`. The interval
        of the plain sum of all outputs is guaranteed after `conformalize`, or else is tracked.

        Args:
            weights: One for each output, or an array shaped like `mean()`. With None, all are 1.

        >>> calibrated_model(x).total().stddev().shape
        TensorShape([200, 1])
        """
        mean, sd, loadings = self.loc, self.stddev(), self._loadings("total")
        plain = tf.constant(loadings.shape[0] == self._layout.outputs)
        if weights is None:
            w = tf.ones(loadings.shape[:1], self.dtype)
        else:
            w = checked_weights(weights, mean)
            mean, sd, plain = w * mean, w * sd, plain & tf.reduce_all(w == 1)
        loc = tf.cast(tf.reduce_sum(tf.cast(mean, tf.float64), -1, keepdims=True), self.dtype)
        rounding = tf.reduce_sum(rounding_error(mean), -1, keepdims=True)
        tables = {name: self._source.table(name) for name in TOTAL_TABLES}
        scale = sd_of_sum(sd, loadings)
        total = Total(loc, scale, rounding, w[..., None, :], tables, plain, self._sizes)
        total.__dict__["_indexes"] = self._indexes
        return total

    def _require_regression(self, method: str) -> None:
        if self._likelihood.takes_logits:
            raise ValueError(
                f"`{method}` is for regression and counts. For a classifier, use `prediction_set` "
                "or `probability_interval`."
            )

    def _classifier(self, method: str) -> Classifier:
        if isinstance(self._likelihood, Classifier):
            return self._likelihood
        raise ValueError(
            f"`{method}` is for classifiers, and this head's likelihood is {self._kind!r}. For "
            "regression, use `interval`. For a classifier, compile with a cross-entropy loss or "
            "pass `likelihood` to the head, and then calibrate."
        )

    def _logits(self, method: str) -> tuple[tf.Tensor, tf.Tensor]:
        """The network's own logits and those of `predictive()`, each `[..., classes]`."""
        self._classifier(method)
        outputs = self._layout.outputs
        dist = self[..., None] if outputs == 1 and self.loc.shape[-1:] != [1] else self
        known = None if dist._picked is None else tf.get_static_value(dist._picked)
        whole = dist.loc.shape[-1:] == [outputs]
        if not whole or (known is not None and np.any(known != np.arange(outputs))):
            raise ValueError(f"`{method}` needs all the classes. Slice its result instead.")
        logits = dist._whole(dist._part("predictive")["logits"])
        return class_logits(dist.loc), class_logits(logits)

    def _last_axis(self, method: str) -> Array:
        """Which outputs lie along the last axis. It raises if a slice has left rows there."""
        if self._picked is None:
            return np.arange(self._layout.outputs)
        width = self.loc.shape[-1] if self.loc.shape.rank else None
        if width is not None and width <= self._layout.outputs:
            outputs = tf.nn.relu(tf.reduce_max(tf.reshape(self._picked, [-1, width]), 0))
            known = None if 0 in self.loc.shape else tf.get_static_value(outputs)
            if known is None or len(set(known)) == width:
                return outputs
        raise ValueError(
            f"`{method}` works along the outputs, which are no longer this slice's last axis. "
            "Slice its result instead. For totals across rows, use joint(..., noise=True)."
        )

    def _loadings(self, method: str) -> tf.Tensor:
        """The correlation's loadings, for the outputs on the last axis."""
        self._require_regression(method)
        block, outputs = self._table("correlation"), self._last_axis(method)
        if is_present(block) is False and outputs.shape[0] > 1:
            raise RuntimeError(f"`{method}` needs the outputs' correlation, {CALIBRATE_AGAIN}")
        return folded(self.dtype, tf.gather, block.loadings, outputs)

    def _batch_shape(self) -> tf.TensorShape:
        return self.loc.shape

    def _batch_shape_tensor(self, **_: object) -> tf.Tensor:
        return tf.shape(self.loc)

    def _mean(self) -> tf.Tensor:
        return self.loc

    _mode = _mean

    def _variance(self) -> tf.Tensor:
        normal = self._part("normal")
        return self._whole(normal["epistemic"] + normal["noise"])

    def _stddev(self) -> tf.Tensor:
        return tf.sqrt(self._variance())

    def _log_prob(self, x: tf.Tensor) -> tf.Tensor:
        return self._as_loss().log_prob(align(x, self.loc))

    def _as_loss(self) -> Distribution:
        """The plain Normal that a loss scores, as in a user's own training loop."""
        if self._source.status_when_asked() is Status.TRAINING:
            warn_of_training_loss()
            return tfp.distributions.Normal(self.loc, tf.ones_like(self.loc))
        scale = self.scale
        # A loss that is NaN for want of error bars has no gradient, which would spoil the weights.
        loc = tf.where(tf.math.is_nan(scale), tf.stop_gradient(self.loc), self.loc)
        return tfp.distributions.Normal(loc, scale)

    def _z(self, x: tf.Tensor, scale: tf.Tensor | None = None) -> tf.Tensor:
        return super()._z(align(x, self.loc), scale)

    @property
    def shape(self) -> tf.TensorShape:
        return self.loc.shape

    @property
    def ndim(self) -> int:
        return self.loc.shape.rank

    def numpy(self) -> np.ndarray:
        """The network's own output."""
        return self._network_output.numpy()

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        backend.check_conversion(self._followed)
        return np.asarray(self.numpy(), dtype)

    def __tf_tensor__(self, dtype: tf.DType | None = None, name: str | None = None) -> tf.Tensor:
        return tf.cast(self._network_output, dtype or self.dtype)

    def __len__(self) -> int:
        return len(self.loc)

    def __iter__(self) -> Iterator["PredictiveNormal"]:
        return (self[i] for i in range(len(self)))

    def __float__(self) -> float:
        return self.numpy().item()

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        """Hands NumPy the network's output, since `np.mean` would call our own `mean`."""
        args, kwargs = tf.nest.map_structure(_as_array, (args, kwargs))
        return function(*args, **kwargs)

    def __hash__(self) -> int:
        return id(self)

    def __reduce__(self) -> tuple[object, ...]:
        fixed = self._kind, self._sizes, self._picked
        return PredictiveNormal, (self.loc, self._network_output, self._spread, *fixed)

    def __getitem__(self, index: object) -> "PredictiveNormal":
        index = backend.readable(index)
        return self._with(lambda value: take(value, index))

    def _with(self, change: Callable[[tf.Tensor], tf.Tensor]) -> "PredictiveNormal":
        """A view that applies `change`, such as a slice, to each tensor of the mean's shape."""
        tensors = change(self.loc), change(self._network_output)
        picked = change(self._whole(self._outputs))
        changed = PredictiveNormal(*tensors, self._source, self._kind, self._sizes, picked)
        changed.__dict__.update(_slice_of=(self, change))
        return changed


def _as_array(value: object) -> object:
    return value.numpy() if isinstance(value, PredictiveNormal) else value


def evaluation_of(output: object) -> Evaluation | None:
    """The head's call that gave a model's output, unless that was sliced or has left a graph."""
    if not isinstance(output, PredictiveNormal) or output._slice_of is not None:
        return None
    return output._source if isinstance(output._source, Evaluation) else None


def with_tables(output: object, vectors: Vectors | None = None) -> object:
    """A distribution with all its parts computed, and with the tables that are among `vectors`."""
    if not isinstance(output, PredictiveNormal):
        return output
    spread = output._spread
    spread["tables"] |= {name: vectors[name] for name in TABLES if vectors and name in vectors}
    fixed = output._kind, output._sizes, output._picked
    return PredictiveNormal(output.loc, output._network_output, spread, *fixed)


def concatenate(first: Any, *rest: Any) -> Any:
    """Joins tensors, or distributions, along the rows."""
    if not rest or first is None:
        return first
    if not isinstance(first, PredictiveNormal):
        return tf.concat([first, *rest], 0)
    if evaluation_of(first):
        loc, output = map(concatenate, *((d.loc, d._network_output) for d in (first, *rest)))
        batches = [d._source for d in (first, *rest)]
        return PredictiveNormal(loc, output, Batched(batches), first._kind, first._sizes)
    rows = ((d.loc, d._network_output, d._spread["parts"], d._picked) for d in (first, *rest))
    loc, output, parts, picked = tf.nest.map_structure(concatenate, *rows)
    spread = first._spread | {"parts": parts}
    return PredictiveNormal(loc, output, spread, first._kind, first._sizes, picked)


def _on_output(function: Callable[..., object], reflected: bool = False) -> Callable[..., object]:
    """An operator of the distribution, which applies `function` to the network's output."""

    def method(self: PredictiveNormal, *others: object) -> object:
        # With an error bar, the result is one of TensorFlow's tensors too.
        if any(isinstance(other, tf.Tensor) for other in others):
            operands = [self._network_output, *others]
        else:
            arrays = (backend.from_tf(a) if isinstance(a, np.ndarray) else a for a in others)
            operands = [self._native, *arrays]
        return function(*(operands[::-1] if reflected else operands))

    return method


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul"):
    setattr(PredictiveNormal, f"__r{_name}__", _on_output(getattr(operator, _name), reflected=True))
    setattr(PredictiveNormal, f"__{_name}__", _on_output(getattr(operator, _name)))
for _name in ("neg", "abs", "lt", "le", "gt", "ge", "eq", "ne"):
    setattr(PredictiveNormal, f"__{_name}__", _on_output(getattr(operator, _name)))
