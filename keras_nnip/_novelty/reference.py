"""The block "reference": what ordinary rows are like, and which rows calibration has seen."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf
from scipy import special, stats

from keras_nnip._core.layout import Blocks
from keras_nnip._core.recipe import RECIPE
from keras_nnip._core.rounding import with_margin
from keras_nnip._core.rows import Rows, row_keys
from keras_nnip._core.sample import SAMPLE_SIZE, Sample
from keras_nnip._gp.problem import Problem, Setup
from keras_nnip._novelty import fit as novelty

NOVELTIES = 1024
_ALL = 2.0**52  # a reach beyond every hash


class Keys(NamedTuple):
    """The least hashes of a set of rows. They tell how many other rows repeat one of the set."""

    least: tf.Tensor  # [SAMPLE_SIZE], ascending, as `Keys.shorten` gives them
    count: tf.Tensor  # [], how many of them are in use
    natural_rate: tf.Tensor  # [], the share of fresh rows that would repeat one by chance
    reach: tf.Tensor  # [], the set's hashes up to this one are all here

    @staticmethod
    def shorten(keys: tf.Tensor) -> np.ndarray:
        """`Rows.key` in the 52 bits that a float64 holds, in the same order."""
        return (np.asarray(keys) >> 12).astype(float)

    @classmethod
    def of(cls, sample: Sample | None) -> "Keys":
        if sample is None or not sample.seen:
            return cls(np.zeros(0), 0, 0.0, _ALL).plus(np.zeros(0, np.int64))
        key = sample.tally.key[:SAMPLE_SIZE]
        return cls(np.zeros(0), 0, sample.repeat_rate(key[-1]), _ALL).plus(key)

    def plus(self, key: np.ndarray) -> "Keys":
        least = np.union1d(np.asarray(self.least)[: int(self.count)], self.shorten(key))
        reach = min(float(self.reach), *least[SAMPLE_SIZE - 1 :][:1], np.inf)
        least = least[least <= reach]
        values = np.pad(least, (0, SAMPLE_SIZE - len(least))), len(least), self.natural_rate, reach
        return Keys(*(tf.constant(value, tf.float64) for value in values))

    @property
    def is_whole(self) -> bool:
        return float(self.reach) == _ALL

    def judge(self, keys: tf.Tensor) -> tuple[np.ndarray, np.ndarray]:
        """Which of `keys` repeat a row of the set, and which the hashes can judge at all."""
        short = self.shorten(keys)
        return np.isin(short, np.asarray(self.least)[: int(self.count)]), short <= float(self.reach)

    def repeats(self, keys: tf.Tensor) -> tuple[int, int]:
        repeats, judged = self.judge(keys)
        return int(repeats.sum()), int(judged.sum())

    def after(self, keys: np.ndarray, share: float) -> "Keys":
        """With new rows, which are a `share` of all. The more rows, the more repeat by nature.

        Rows that are passed again repeat too, so the rate grows no faster than chance can make it.
        """
        (repeats, judged), rate = self.judge(keys), float(self.natural_rate)
        _, place, copies = np.unique(keys, return_inverse=True, return_counts=True)
        found = np.sum((repeats | (copies[place] > 1)) & judged)
        least = max(rate, bool(found) / (float(self.count) + 1))
        fastest = 1 - (1 - least) ** (1 / (1 - share))
        shown = (found + 2 * np.sqrt(found + 1)) / max(judged.sum(), 1)
        rate = min(fastest, max(rate, shown))
        return self._replace(natural_rate=rate).plus(keys)

    def beyond_chance(self, repeats: float, judged: float) -> bool:
        # The natural rate is itself an estimate, from `size` rows.
        size = float(self.count) + 1
        rate = min(float(self.natural_rate) + 1 / size, 1)
        error = np.sqrt(judged * rate * (1 - rate) * (1 + judged / size))
        return bool(repeats > judged * rate + RECIPE.common.surprise * error)


class Reference(NamedTuple):
    novelties: tf.Tensor  # [NOVELTIES], ascending: of ordinary rows that the GP has not seen
    count: tf.Tensor  # [], how many of them are in use; the rest are 2, above any novelty
    training: Keys
    validation: Keys
    inputs: Keys  # of both, without their targets: for rows that come with none, or in another form

    @property
    def usual_novelty(self) -> float:
        return float(np.quantile(np.asarray(self.novelties)[: int(self.count)], 0.95))

    def having_seen(self, sample: Sample, raw: bool, share: float) -> "Reference":
        """With the hashes of an `update`'s rows, in their own dtype, which are a `share` of all."""
        tally, inputs = sample.tally, sample.rows.inputs
        keys = np.repeat(tally.key[:SAMPLE_SIZE], np.ceil(tally.copies[:SAMPLE_SIZE]).astype(int))
        return self._replace(
            training=self.training.after(keys, share),
            inputs=self.inputs.after(np.asarray(row_keys(inputs, inputs[:, :0], raw)), share),
        )


def _thinned(values: np.ndarray, count: int) -> np.ndarray:
    """`count` values in order, that are distributed as `values` are, rounded upwards."""
    ranks = np.ceil(np.arange(1, count + 1) * np.size(values) / max(count, 1)).astype(int)
    return np.sort(np.ravel(values))[ranks - 1]


def _stored(values: np.ndarray) -> tuple[tf.Tensor, tf.Tensor]:
    values = _thinned(values, min(np.size(values), NOVELTIES))
    padded = np.pad(values, (0, NOVELTIES - len(values)), constant_values=2)
    return tf.constant(padded, tf.float64), tf.constant(len(values), tf.float64)


def _novelty(setup: Setup, blocks: Blocks, rows: Rows) -> np.ndarray:
    moments = blocks["process"].moments(setup.family, rows)
    return np.ravel(novelty.novelty(setup, blocks, rows, moments))


def _just_above(novelties: np.ndarray) -> np.ndarray:
    """Adds a margin, so that an input that comes again ties with its copies in every last bit."""
    logits = special.logit(novelties.clip(1e-30, 1))
    values, counts = np.unique(logits, return_counts=True)
    return np.repeat(special.expit(with_margin(values, counts)), counts)


def _input_keys(problem: Problem) -> Keys:
    """The hashes of the samples' inputs, which may repeat where whole rows do not."""
    samples = [each for each in (problem.training, problem.validation) if each and each.seen]
    if not samples:
        return Keys.of(None)
    inputs = tf.concat([sample.rows.inputs for sample in samples], 0)
    key = np.asarray(row_keys(inputs, inputs[:, :0], problem.network.raw_inputs))
    kinds, copies = np.unique(key, return_counts=True)
    judged = copies[:SAMPLE_SIZE]
    rate = judged[judged > 1].sum() / judged.sum() + problem.training.repeat_rate()
    return Keys.of(None)._replace(natural_rate=min(rate, 1)).plus(kinds)


def fit(problem: Problem, blocks: Blocks) -> Reference:
    rows, enough = problem.validation_rows, RECIPE.rows.enough
    values = np.zeros(0) if rows is None else _just_above(_novelty(problem.setup, blocks, rows))
    if len(values) < enough:
        # Too few validation rows are made up for by left-out training rows, a few for each.
        left_out = np.ravel(novelty.left_out(problem, blocks))
        wanted = (RECIPE.novelty.folds - 1) * (enough - len(values))
        count = len(left_out) if rows is None else min(len(left_out), wanted)
        values = np.r_[values, _thinned(left_out, count)]
    keys = Keys.of(problem.training), Keys.of(problem.validation)
    return Reference(*_stored(values), *keys, _input_keys(problem))


def updated(setup: Setup, old: Blocks, new: Blocks, sample: Sample, seen: int) -> Reference | None:
    """Ordinary rows are now a mixture of the `seen` old ones and the new `sample`."""
    reference, rows = old["reference"], sample.rows.part(0, NOVELTIES).in_float64()
    values = np.asarray(reference.novelties)[: int(reference.count)]
    if not len(values):
        return None
    # Old and new values are kept in proportion to their rows. The count is rounded at random, so
    # that many updates of one row add up to the same.
    rng, size = np.random.default_rng(seen), min(NOVELTIES, len(values) + rows.size)
    count = int(size * sample.seen / (seen + sample.seen) + rng.random())
    many = rows.size >= RECIPE.rows.enough / 2
    if not count and not many and size == len(values):
        return reference
    fresh = np.ravel(novelty.left_out_of(setup, new, rows))
    if many:
        formerly = _novelty(setup, old, rows)
        # More rows like the old ones make the old ones more familiar too.
        if stats.ks_2samp(formerly, values, method="asymp").pvalue > RECIPE.common.p_value:
            now, before = (np.quantile(v, 1 - RECIPE.shares.minor) for v in (fresh, formerly))
            values = values * min(1, now / before)
    parts = zip((values, fresh), (size - count, count), strict=True)
    novelties, size = _stored(np.concatenate([rng.choice(v, n, n > len(v)) for v, n in parts]))
    return reference._replace(novelties=novelties, count=size)
