"""The decisions that users make from a distribution."""

from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp

from keras_nnip._conformal import nonconformity
from keras_nnip._conformal.groups import keys_for_rows
from keras_nnip._conformal.guarantees import side_slot
from keras_nnip._conformal.learn_then_test import fewest_rows
from keras_nnip._conformal.thresholds import Thresholds, count_below
from keras_nnip._inference.schema import packing
from keras_nnip._layer import lookups
from keras_nnip._layer.lookups import folded, if_present, known_absent
from keras_nnip._layer.total import Total
from keras_nnip._warnings import warn

_CALIBRATE_AGAIN = "which this head lacks. Call keras_nnip.calibrate(model, x, y) again."


class Decisions:
    """Methods of `PredictiveNormal`. AutoGraph is slow on them, and warns at every `:=`."""

    @tf.autograph.experimental.do_not_convert
    def interval(
        self: Any, level: float = 0.9, *, side: str = "both", groups: Any = None
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """`(low, high)`, each shaped like `mean()`, which hold a share `level` of the targets.

        It is the central interval of `predictive()`: an estimate, until `conformalize` makes it a
        guarantee or `track` adjusts it. Both ends belong to it, and each output has its own.

        Args:
            level: Between 0 and 1.
            side: With "upper" only `high` limits the target, and with "lower" only `low`. The other
                end is the bound, or infinite.
            groups: A label for each row, as given to `conformalize`, for the level in each group.

        >>> low, high = calibrated_model(x).interval(0.9)
        >>> bool(tf.reduce_all(low < high))
        True
        """
        self._require_regression("interval")
        level = lookups.check_share("level", level, 0.9)
        z = tf.constant(lookups.normal_score(level, side), self.dtype)
        keys, predictive = keys_for_rows(groups, self.loc), self.predictive()
        conformal, tracking = self._block("conformal"), self._block("tracking")
        outputs = np.arange(self._layout.outputs) if self._picked is None else self._picked

        def guaranteed() -> tf.Tensor:
            return lookups.threshold(conformal, level, side_slot(outputs, side), keys, self.dtype)

        t = if_present(tracking, lambda: z, lambda: if_present(conformal, guaranteed, lambda: z))
        if not known_absent(tracking):
            logs = folded(self.dtype, tf.gather, tracking.log_factors, outputs)
            predictive = predictive.copy(scale=predictive.scale * tf.exp(logs))
        return lookups.ends(predictive._at_score, t, side)

    @tf.autograph.experimental.do_not_convert
    def prediction_set(
        self: Any, level: float = 0.9, *, groups: Any = None, by_class: bool = False
    ) -> tf.Tensor:
        """Booleans `[..., classes]`: sets that hold the true class in a share `level` of the rows.

        After `conformalize` that is a guarantee, and a set has every class whose probability under
        `predictive()` passes a threshold, so it may be empty. Before, it is the smallest set whose
        probabilities sum to `level`. One sigmoid gives two classes.

        Args:
            level: Between 0 and 1.
            groups: A label for each row, as given to `conformalize`, for the level in each group.
            by_class: After `conformalize`, keeps the level among the rows of each true class.

        >>> model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(8, "relu")])
        >>> model.add(SparseGPHead(3, likelihood="categorical", num_points=16))
        >>> _ = calibrate(model, x)
        >>> model(x).prediction_set(0.9).shape
        TensorShape([200, 3])
        """
        level, logits = lookups.check_share("level", level, 0.9), self._logits("prediction_set")[1]
        keys, conformal = keys_for_rows(groups, logits), self._block("conformal")

        def guaranteed() -> tf.Tensor:
            slots = 1 + np.arange(logits.shape[-1]) if by_class else 0
            limit = lookups.threshold(conformal, level, slots, keys, self.dtype)
            return ~(nonconformity.odds_against(logits) > limit)

        return if_present(
            conformal, guaranteed, lambda: nonconformity.likeliest_classes(logits, level)
        )

    @tf.autograph.experimental.do_not_convert
    def accept(self: Any, error: float = 0.05) -> tf.Tensor:
        """Booleans `[...]`: the rows on which to trust the network's own class.

        With 90% confidence, the long-run error among such rows is at most `error`. It needs
        `conformalize`, and accepts no row if the held-out ones cannot show so low an error.

        >>> model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(8, "relu")])
        >>> model.add(SparseGPHead(3, likelihood="categorical", num_points=16))
        >>> _ = calibrate(model, x[:100])
        >>> _ = conformalize(model, x[100:], np.argmax(model(x[100:]), 1))
        >>> model(x).accept(0.05).shape
        TensorShape([200])
        """
        error, (own, logits) = lookups.check_share("error", error, 0.05), self._logits("accept")
        if known_absent(conformal := self._block("conformal")):
            raise RuntimeError(
                "`accept` needs labelled rows that nothing else has seen. Call "
                "keras_nnip.conformalize(model, x_held_out, y_held_out), and then predict again."
            )
        limit = folded(self.dtype, Thresholds.at, conformal.acceptance, 0, 1 - error, -np.inf)
        if tf.get_static_value(limit) == -np.inf:
            warn(
                f"The held-out rows cannot show an error of {error:g} or less, so no row is "
                f"accepted. That needs at least {fewest_rows(error):,} confident rows "
                "with no mistake, and often several times as many. Pass `conformalize` more rows, "
                "or allow a larger error."
            )
        return (
            nonconformity.of_class(nonconformity.odds_against(logits), tf.argmax(own, -1)) <= limit
        )

    @tf.autograph.experimental.do_not_convert
    def p_value(self: Any) -> tf.Tensor:
        """`(1 + held-out rows at least as novel) / (n + 1)`, shaped like `novelty()`.

        After `conformalize`, flagging `p_value() <= a` flags at most a share `a` of ordinary rows,
        on average. Before, it is an estimate from the rows of the calibration. It is 0 for a row
        on which the network gives NaN.

        >>> float(calibrated_model(x[:1] + 50).p_value()[0, 0]) < 0.01
        True
        """
        novelty, alarms = self._part("novelty")["novelty"], self._block("alarms")

        def guaranteed() -> tf.Tensor:
            table = alarms.novelties
            tails = folded(self.dtype, lambda keys: tf.concat([[1], 1 - keys], 0), table.keys)
            limits = folded(self.dtype, tf.identity, table.scores)
            return tf.gather(tails, count_below(limits, novelty))

        def estimated() -> tf.Tensor:
            reference = self._table("reference")
            if tf.get_static_value(reference.count) == 0:
                raise RuntimeError(f"`p_value` needs ordinary rows' novelty, {_CALIBRATE_AGAIN}")
            less = tf.cast(count_below(reference.novelties, novelty), self.dtype)
            return (1 + tf.nn.relu(reference.count - less)) / (1 + reference.count)

        # A NaN would fail every comparison, and so pass for an ordinary row.
        found = if_present(alarms, guaranteed, estimated)
        return self._whole(tf.where(novelty <= 1, found, tf.zeros_like(found)))

    @tf.autograph.experimental.do_not_convert
    def multivariate(self: Any) -> Any:
        """A multivariate Normal over the last axis, with the correlation of the outputs' errors.

        Its means and variances are this distribution's. It treats rows as independent.

        >>> calibrated_model(x).multivariate().event_shape
        TensorShape([1])
        """
        sd, (loadings, own, _) = self.stddev(), self._correlation("multivariate")
        return tfp.distributions.MultivariateNormalDiagPlusLowRankCovariance(
            self.loc, tf.square(sd) * own, sd[..., None] * loadings
        )

    @tf.autograph.experimental.do_not_convert
    def total(self: Any, weights: Any = None) -> Total:
        """A Normal around the network's weighted sum over the last axis, with an `interval`.

        It is one output wide, counts the outputs' correlation, and ignores `bounds` and `track`.
        After `conformalize`, the interval of the plain sum of all outputs is guaranteed.

        Args:
            weights: One for each output, or an array shaped like `mean()`. With None, all are 1.

        >>> calibrated_model(x).total().stddev().shape
        TensorShape([200, 1])
        """
        sd, (loadings, own, plain) = self.stddev(), self._correlation("total")
        mean = self.loc
        if weights is not None:
            weights = tf.cast(tf.convert_to_tensor(weights, dtype_hint=self.dtype), self.dtype)
            rank = weights.shape.rank
            if not rank or not weights.shape.is_compatible_with(mean.shape[-rank:]):
                raise ValueError(
                    f"`weights` must have one value for each of the {mean.shape[-1]} outputs, or "
                    f"the mean's shape. Got shape {weights.shape}."
                )
            mean, sd, plain = weights * mean, weights * sd, plain & tf.reduce_all(weights == 1)
        shared = tf.reduce_sum(tf.square(tf.tensordot(sd, loadings, 1)), -1, keepdims=True)
        variance = shared + tf.reduce_sum(tf.square(sd) * own, -1, keepdims=True)
        loc, table = tf.reduce_sum(mean, -1, keepdims=True), self._source.table("conformal")
        return Total(loc, tf.sqrt(variance), table, plain, self._sizes)

    def _block(self: Any, name: str) -> Any:
        places = packing(name, self._layout, self._likelihood)
        return lookups.unpacked(places, self._source.table(name))

    def _require_regression(self: Any, method: str) -> None:
        if self._likelihood.regions(self._layout.outputs) != "intervals":
            raise ValueError(
                f"`{method}` is for regression and counts. For a classifier, use `prediction_set`."
            )

    def _last_axis(self: Any, method: str) -> Any:
        """Which outputs lie along it. It raises if a slice is known to have left rows there."""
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

    def _logits(self: Any, method: str) -> tuple[tf.Tensor, tf.Tensor]:
        """The network's own and those of `predictive()`, each `[..., classes]`."""
        outputs = self._layout.outputs
        if (regions := self._likelihood.regions(outputs)) == "intervals":
            raise ValueError(f"`{method}` is for classifiers. For regression, use `interval`.")
        if regions is None:
            raise ValueError(
                f"`{method}` needs one class a row, and this model is multi-label. Use the "
                "probabilities of `predictive()`, or give each label an output of its own."
            )
        dist = self[..., None] if outputs == 1 and self.loc.shape[-1:] != [1] else self
        known = None if dist._picked is None else tf.get_static_value(dist._picked)
        whole = dist.loc.shape[-1:] == [outputs]
        if not whole or (known is not None and np.any(known != np.arange(outputs))):
            raise ValueError(f"`{method}` needs all the classes. Slice its result instead.")
        logits = dist._whole(dist._part("predictive")["logits"])
        return nonconformity.class_logits(dist.loc), nonconformity.class_logits(logits)

    def _correlation(self: Any, method: str) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """The last axis' loadings, the variance that each has alone, and whether all are there."""
        self._require_regression(method)
        block, outputs = self._block("correlation"), self._last_axis(method)
        if known_absent(block) and outputs.shape[0] > 1:
            raise RuntimeError(f"`{method}` needs the outputs' correlation, {_CALIBRATE_AGAIN}")
        loadings = folded(self.dtype, tf.gather, block.loadings, outputs)
        everything = tf.constant(outputs.shape[0] == self._layout.outputs)
        return loadings, 1 - tf.reduce_sum(tf.square(loadings), 1), everything
