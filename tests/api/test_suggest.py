"""`suggest`, and the greedy design behind it."""

import tracemalloc

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from keras import layers

from keras_nnip import attach, calibrate, suggest
from keras_nnip._gp.design import Belief, greedy
from tests import support

pytestmark = pytest.mark.filterwarnings("ignore::keras_nnip.UncertaintyWarning")


def _with_two_gaps():
    rng = np.random.default_rng(0)
    x = rng.choice([-4, 0, 4], (400, 1)) + rng.uniform(-0.7, 0.7, (400, 1))
    y = np.sin(x) + np.where(x > 3, 0.6, 0.05) * rng.normal(size=x.shape)
    model = attach(support.trained(x.astype("float32"), y.astype("float32"), steps=300))
    calibrate(model, x, y)
    return model


model = support.restoring(_with_two_gaps)
CANDIDATES = np.random.default_rng(1).uniform(-4.6, 4.6, (300, 1)).astype("float32")


@pytest.mark.parametrize("seed", range(3))
def test_each_pick_is_the_best_by_exact_conditioning(seed):
    rng = np.random.default_rng(seed)
    x, noise, weight = rng.normal(size=(30, 2)), rng.uniform(0.01, 1, 30), rng.uniform(1, 3, 30)
    prior = np.exp(-np.sum((x[:, None] - x) ** 2, 2))

    def left(rows):
        gram = prior[np.ix_(rows, rows)] + np.diag(noise[rows])
        return weight @ np.diag(prior - prior[:, rows] @ np.linalg.solve(gram, prior[rows]))

    picks = []
    for _ in range(8):
        picks += [min(set(range(30)) - set(picks), key=lambda row: left([*picks, row]))]
    assert greedy([Belief(prior, noise, weight)], np.ones(30, int), 8) == picks


def test_a_batch_goes_to_both_gaps_and_not_to_the_noisy_rows(model):
    picked = CANDIDATES[suggest(model, CANDIDATES, 4), 0]
    assert np.all(np.abs(np.abs(picked) - 2) < 1.3) and picked.min() < 0 < picked.max()


def test_the_best_come_first(model):
    many = suggest(model, CANDIDATES, 20)
    np.testing.assert_array_equal(suggest(model, CANDIDATES, 5), many[:5])


def test_neither_order_nor_form_changes_the_picks(model):
    expected, order = suggest(model, CANDIDATES, 8), np.random.default_rng(0).permutation(300)
    np.testing.assert_array_equal(order[suggest(model, CANDIDATES[order], 8)], expected)
    batches = tf.data.Dataset.from_tensor_slices(CANDIDATES).batch(7)
    frame = pd.DataFrame(CANDIDATES, index=order)
    for form in (batches, frame, CANDIDATES.astype(float)):
        np.testing.assert_array_equal(suggest(model, form, 8), expected)


def test_copies_are_different_candidates(model):
    copies = np.repeat(CANDIDATES[:5], 4, 0)
    assert sorted(suggest(model, copies, 20)) == list(range(20))


def test_very_many_candidates_take_bounded_memory(model):
    candidates = np.random.default_rng(2).uniform(-4.6, 4.6, (100_000, 1)).astype("float32")
    tracemalloc.start()
    picks = suggest(model, candidates, 4)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    picked = candidates[picks, 0]
    assert peak < 3e8
    assert np.all(np.abs(np.abs(picked) - 2) < 1.3) and picked.min() < 0 < picked.max()


def test_a_batch_may_be_larger_than_a_pool(model):
    candidates = np.random.default_rng(2).uniform(-4.6, 4.6, (5000, 1)).astype("float32")
    assert len(set(suggest(model, candidates, 2100))) == 2100


def test_sequences_are_picked_whole():
    x = np.random.default_rng(0).normal(size=(200, 5, 2)).astype("float32")
    model = attach(
        keras.Sequential([keras.Input((5, 2)), layers.Dense(4, "tanh"), layers.Dense(1)])
    )
    calibrate(model, x, x[..., :1] ** 2)
    candidates = x[:50] + 0.1
    candidates[17, 3] = 8
    assert suggest(model, candidates, 3)[0] == 17


@pytest.mark.parametrize(
    ("candidates", "count", "words"),
    [
        (CANDIDATES, 301, "300 candidates"),
        (CANDIDATES, 0, "count"),
        (CANDIDATES, 2.5, "count"),
        (CANDIDATES, None, "count"),
        (np.r_[CANDIDATES, [[np.nan]]], 3, "NaN"),
        (
            lambda: tf.data.Dataset.from_tensor_slices(CANDIDATES).shuffle(300).batch(9),
            3,
            "shuffled",
        ),
    ],
    ids=["too many", "none", "a fraction", "None", "NaN", "shuffled"],
)
def test_bad_input_is_refused(model, candidates, count, words):
    with pytest.raises((ValueError, TypeError), match=words):
        suggest(model, candidates() if callable(candidates) else candidates, count)
