"""The block "reference": what ordinary rows are like, and which rows calibration has seen."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from keras_nnip._inference import novelty
from keras_nnip._likelihoods.protocol import Blocks, Likelihood, Problem, Setup
from keras_nnip._math.layout import Entry, Layout
from keras_nnip._math.rows import SAMPLE_SIZE, Rows, Sample

NOVELTIES = 1024


class Keys(NamedTuple):
    """The least hashes of a set of rows. They tell how many other rows repeat one of the set."""

    least: tf.Tensor  # [SAMPLE_SIZE], ascending, as `Keys.shorten` gives them
    count: tf.Tensor  # [], how many of them are in use
    natural_rate: tf.Tensor  # [], the share of fresh rows that would repeat one by chance

    @staticmethod
    def shorten(keys: tf.Tensor) -> np.ndarray:
        """`Rows.key` in the 52 bits that a float64 holds, in the same order."""
        return (np.asarray(keys) >> 12).astype(float)

    @classmethod
    def of(cls, sample: Sample | None, natural_rate: float) -> "Keys":
        least = np.zeros(0) if sample is None or not sample.seen else cls.shorten(sample.rows.key)
        values = np.pad(least, (0, SAMPLE_SIZE - len(least))), len(least), natural_rate
        return cls(*(tf.constant(value, tf.float64) for value in values))

    def repeats(self, keys: tf.Tensor) -> tuple[int, int]:
        """How many of `keys` repeat a row of the set, out of how many the hashes can judge."""
        least, short = np.asarray(self.least)[: int(self.count)], self.shorten(keys)
        judged = short[short <= least[-1]] if len(least) == SAMPLE_SIZE else short
        return int(np.isin(judged, least).sum()), len(judged)


class Reference(NamedTuple):
    novelties: tf.Tensor  # [NOVELTIES], ascending: of ordinary rows that the GP has not seen
    count: tf.Tensor  # [], how many of them are in use; the rest are 2, above any novelty
    training: Keys
    validation: Keys

    @property
    def usual_novelty(self) -> float:
        return float(np.quantile(self.novelties[: int(self.count)], 0.95))


def entries(layout: Layout, likelihood: Likelihood) -> Reference:
    def keys(name: str) -> Keys:
        least = Entry(f"{name}.keys", SAMPLE_SIZE)
        return Keys(least, Entry(f"{name}.count"), Entry(f"{name}.natural_rate"))

    novelties = Entry("novelties", NOVELTIES)
    return Reference(novelties, Entry("count"), keys("training"), keys("validation"))


def _stored(values: np.ndarray) -> tuple[tf.Tensor, tf.Tensor]:
    values = np.sort(np.ravel(values))
    if len(values) > NOVELTIES:
        values = values[
            np.ceil(np.arange(1, NOVELTIES + 1) * len(values) / NOVELTIES).astype(int) - 1
        ]
    padded = np.pad(values, (0, NOVELTIES - len(values)), constant_values=2)
    return tf.constant(padded, tf.float64), tf.constant(len(values), tf.float64)


def fit(problem: Problem, blocks: Blocks) -> Reference:
    setup, rows = problem.setup, problem.held_out
    if rows is None:
        values = novelty.left_out(problem, blocks)
    else:
        values = novelty.novelty(setup, blocks, rows, blocks["process"].moments(setup.family, rows))
    rate = problem.notes.get("natural_repeats", 0.0)
    return Reference(
        *_stored(values), Keys.of(problem.training, rate), Keys.of(problem.validation, rate)
    )


def update(setup: Setup, blocks: Blocks, rows: Rows) -> Reference | None:
    return None
