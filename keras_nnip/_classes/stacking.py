"""Weighs several opinions of the logits, and gives each class a bias, by the labels' likelihood."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf
from scipy import optimize

from keras_nnip._core.recipe import RECIPE
from keras_nnip._core.rows import Rows, one_hot
from keras_nnip._core.sample import target_totals
from keras_nnip._likelihoods.classifier import Classifier

_LOGITS_AT_ONCE = 2**20
_LEAST_FACTOR = 1e-3  # on the network's logits, whose log is stored


class Stack(NamedTuple):
    factors: np.ndarray  # one for each opinion
    bias: np.ndarray  # [K]

    def __call__(self, opinions: list[np.ndarray], part: slice = slice(None)) -> np.ndarray:
        logits = self.bias + 0 * opinions[0][part]
        for factor, opinion in zip(self.factors, opinions, strict=False):
            logits += factor * opinion[part]
        return logits


class Stacker(NamedTuple):
    likelihood: Classifier
    rates: np.ndarray  # [K], that the probabilities are to have
    trained_rates: np.ndarray  # [K]

    def offset(self, rows: Rows) -> np.ndarray:
        """What these rows' logits have beside the stack's: the network's offset, and their mix.

        Rows with another mix of classes differ by the log of the rates' ratio (Saerens et al.,
        2002). So a class's rate need not come from the few rows that are fitted.
        """
        totals, link = target_totals(rows), self.likelihood.link
        mix = link(totals[0] / totals[1]) - link(self.rates)
        return (
            np.broadcast_to(mix, rows.mean.shape)
            if rows.shift is None
            else mix + rows.shift.numpy()
        )

    def fit(self, rows: Rows, opinions: list[np.ndarray], prior: Stack, sds: np.ndarray) -> Stack:
        """The most probable stack. The factors have a Normal prior, and one whose sd is 0 stays.

        The biases move along a line in the log of the classes' rates, as `class_weight` moves them,
        so rare classes pool their few rows. Each leaves that line under a Student's t prior.
        """
        recipe, classes, count = RECIPE.classes, len(self.rates), len(opinions)
        weight, offset = rows.relative_weight(), self.offset(rows)
        # A few heavy rows are no more evidence than a few.
        weight, target = weight / np.mean(weight**2) * rows.presence, np.nan_to_num(rows.target)
        logs = np.log(self.trained_rates + 1e-4)
        line = recipe.vague_sd * np.stack([np.ones(classes), logs - logs.mean()], 1)
        step, sds = max(1, _LOGITS_AT_ONCE // classes), sds[:count]

        def stack(moves: np.ndarray) -> Stack:
            factors, along, own = np.split(moves, [count, count + 2])
            bias = prior.bias + line @ along + recipe.bias_sd * own
            return Stack(prior.factors[:count] + sds * factors, bias)

        def cost(moves: np.ndarray) -> tuple[float, np.ndarray]:
            normal, own = np.split(moves, [count + 2])
            degrees = RECIPE.common.degrees
            total = normal @ normal / 2 + (degrees + 1) / 2 * np.log1p(own**2 / degrees).sum()
            gradient = np.r_[normal, (degrees + 1) * own / (degrees + own**2)]
            for part in (slice(start, start + step) for start in range(0, rows.size, step)):
                logits = stack(moves)(opinions, part) + offset[part]
                labels = one_hot(tf.constant(target[part]), classes).numpy()
                loss, pull = self.likelihood.loss_and_gradient(logits, labels, weight[part])
                by_factor, by_bias = [np.vdot(pull, each[part]) for each in opinions], pull.sum(0)
                total += loss
                gradient += np.r_[sds * by_factor, by_bias @ line, recipe.bias_sd * by_bias]
            return total, gradient

        least = np.r_[_LEAST_FACTOR, np.zeros(count - 1)] - prior.factors[:count]
        bounds = [(low, None) for low in least / np.maximum(sds, 1e-9)]
        bounds += (classes + 2) * [(None, None)]
        options = {"maxfun": 2 * RECIPE.common.search_steps, "ftol": 1e-7}
        start = np.zeros(len(bounds))
        return stack(optimize.minimize(cost, start, jac=True, bounds=bounds, options=options).x)
