"""Checks that classes which come by name are listed in the order of the network's outputs."""

import numpy as np
from scipy import optimize, special

from keras_nnip._core.recipe import RECIPE
from keras_nnip._core.rows import Rows
from keras_nnip._gp.problem import Setup


def _standardised(values: np.ndarray) -> np.ndarray:
    return (values - values.mean(0)) / (values.std(0) + 1e-12)


def require_network_order(setup: Setup, rows: Rows) -> None:
    """Raises if the labels agree clearly better with the network when its classes are reordered.

    Agreement is a correlation, so class weights and base rates do not change it. Each half of the
    rows finds the best order, and the other half judges it.
    """
    likelihood, logits, target = setup.likelihood, np.asarray(rows.mean), np.asarray(rows.target)
    if not likelihood.takes_logits or likelihood.multi_label(logits.shape[1]) or not target.size:
        return
    known = np.isfinite(logits).all(1) & np.isfinite(target).all(1)
    if logits.shape[1] == 1:
        logits = np.c_[np.zeros_like(logits), logits]
    labels = (target.argmax(1) if target.shape[1] > 1 else target[:, 0])[known]
    classes = np.intersect1d(labels, np.arange(logits.shape[1])).astype(int)
    if len(classes) < 2:
        return
    probs = _standardised(special.softmax(logits[known], 1)[:, classes])
    members = _standardised(labels[:, None] == classes)
    half, gains = np.random.default_rng(0).random(len(labels)) < 0.5, np.zeros(len(labels))
    for own in (half, ~half):
        best = optimize.linear_sum_assignment(members[~own].T @ probs[~own], maximize=True)[1]
        gains[own] = np.sum(members[own] * (probs[own][:, best] - probs[own]), 1)
    if gains.mean() > RECIPE.common.surprise * gains.std() / np.sqrt(len(gains)):
        raise ValueError(
            "The order of these labels' classes contradicts the network: they agree with it far "
            "better in another order. List the categories, or the one-hot columns, in the order "
            "of its outputs, as in y.cat.set_categories(classes). astype('category') and "
            "get_dummies sort them by name."
        )
