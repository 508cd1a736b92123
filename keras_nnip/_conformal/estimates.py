"""The block "estimates": what a classifier's decisions know before `conformalize`."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from keras_nnip._conformal.nonconformity import class_logits
from keras_nnip._conformal.thresholds import Thresholds
from keras_nnip._core.recipe import RECIPE
from keras_nnip._core.rounding import with_margin
from keras_nnip._core.rows import Rows, one_hot
from keras_nnip._core.types import Array
from keras_nnip._likelihoods.classifier import Classifier, odds_against

LEVELS = np.r_[np.arange(1, 1000) / 1000, 0.9995, 0.9999]
_MOST_SCORES = 2**20


class Estimates(NamedTuple):
    rows: Array  # [], how many set the thresholds: 0 if the network may have memorised them all
    thresholds: Thresholds  # of the sets, in one cell
    rates: Array  # [classes], with two for one sigmoid; all 0 if calibration had no labels

    def had_labels(self) -> tf.Tensor:
        return tf.reduce_any(self.rates > 0)

    @classmethod
    def of(cls, likelihood: Classifier, rates: np.ndarray, rows: Rows | None) -> "Estimates":
        """The thresholds that cover each of `LEVELS` on `rows`, whose mean is the fitted logits.

        Each class of a row counts by the mean of its label and its probability. Labels alone are
        few at a high level, and probabilities alone may be off.
        """
        outputs, classes = len(rates), np.r_[1 - rates, rates] if len(rates) == 1 else rates
        if rows is None:
            return cls(0, Thresholds(0 * LEVELS, 0 * LEVELS), classes)
        rows = rows.last(max(_MOST_SCORES // outputs, 1))
        labels, probs = one_hot(rows.target, outputs), likelihood.probs(rows.mean)
        if likelihood.multi_label(outputs):
            # The level is a share of a row's true labels, which its probabilities do not give.
            scores, true = -rows.mean.numpy(), labels.numpy() > 0.5
            shares = true / np.maximum(true.sum(1, keepdims=True), 1) + 1e-12
        else:
            scores, shares = odds_against(class_logits(rows.mean)).numpy(), (labels + probs) / 2
            shares = tf.concat([1 - shares, shares], 1) if outputs == 1 else shares
        scores, place, counts = np.unique(scores.ravel(), return_inverse=True, return_counts=True)
        covered = np.cumsum(np.bincount(place, np.ravel(shares * rows.weight)))
        # The rows have also set the probabilities, so they miss a little less than new ones.
        wanted = 1 - (1 - LEVELS) * rows.size / (rows.size + RECIPE.rows.few)
        limits = with_margin(scores, counts)[np.searchsorted(covered, wanted * covered[-1])]
        return cls(rows.size, Thresholds(LEVELS, np.maximum.accumulate(limits)), classes)
