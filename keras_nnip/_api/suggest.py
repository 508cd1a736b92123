"""`suggest`: which rows to label next."""

from typing import Any, NamedTuple

import keras
import numpy as np

from keras_nnip._conformal.nonconformity import draws
from keras_nnip._core.rows import Rows
from keras_nnip._data.models import ready_heads
from keras_nnip._data.new_rows import new_rows, require_fixed_order
from keras_nnip._data.reader import Chunk, Reader, distribution_of
from keras_nnip._gp.design import Belief, greedy
from keras_nnip._gp.joint import correlations
from keras_nnip._layer.checks import check_count
from keras_nnip._layer.head import SparseGPHead

_POOL = 2048  # the rows of one covariance matrix
_POOL_PER_PICK = 4
_MOST_NUMBERS = 2**24  # in a chunk of candidates


def _epistemic_and_noise(head: SparseGPHead, rows: Rows) -> np.ndarray:
    """`[2, N]`: the two variances, summed over the outputs, each in units of its target's.

    A label of probability `p` observes its log odds with a noise of `1 / (p (1 - p))`, so a
    classifier's are in units of that.
    """
    dist, scale = distribution_of(head, rows), head._state.blocks()["process"].features.target_scale
    if dist._likelihood.takes_logits:
        # The moments come first, since they bring the logits with them.
        variance = np.asarray(dist._part("normal")["function"])
        probs = np.asarray(dist.probs(), float)
        doubt = probs * (1 - probs) * variance
        return np.stack([doubt.sum(1), np.ones(rows.size)]) * np.ravel(rows.weight)
    parts = np.array([dist.epistemic_variance(), dist.noise_variance()], float)
    return np.sum(parts / np.square(scale), 2) * np.ravel(rows.weight)


class _Pool(NamedTuple):
    """Different candidates, drawn with chances in proportion to their epistemic variance.

    The draws come from their hashes, so neither order nor batching matters.
    """

    rows: list[Rows]  # for each head
    variances: np.ndarray  # [heads, 2, N]
    key: np.ndarray  # [N]
    bar: float = 0.0  # the greatest priority of those that were dropped

    @classmethod
    def of(cls, heads: list[SparseGPHead], chunks: list[Chunk]) -> "_Pool":
        """A chunk's candidates. A sequence or an image takes part by its least certain position."""
        rows, variances = [], []
        for head, chunk in zip(heads, chunks, strict=True):
            found = _epistemic_and_noise(head, chunk.values)
            if not np.isfinite(found).all():
                raise ValueError(
                    "Some candidates have NaN, infinity or absurd values. Drop or mend them."
                )
            order = np.lexsort([-found[0], chunk.row])
            places = order[np.unique(chunk.row[order], return_index=True)[1]]
            rows.append(chunk.values.take(places))
            variances.append(found[:, places])
        return cls(rows, np.array(variances), np.sum([each.key for each in rows], 0))

    @property
    def size(self) -> np.ndarray:
        return self.variances[:, 0].sum(0) + 1e-300

    def take(self, places: np.ndarray) -> "_Pool":
        rows = [each.take(places) for each in self.rows]
        return _Pool(rows, self.variances[..., places], self.key[places], self.bar)

    def joined(self, other: "_Pool") -> "_Pool":
        rows = [Rows.concat(pair) for pair in zip(self.rows, other.rows, strict=True)]
        variances = np.concatenate([self.variances, other.variances], 2)
        return _Pool(rows, variances, np.r_[self.key, other.key], self.bar)

    def thinned(self, most: int) -> "_Pool":
        """At most `most` candidates, by priority sampling (Duffield, Lund and Thorup, 2007)."""
        first = np.unique(self.key, return_index=True)[1]
        priority = self.size / np.maximum(draws(self.key), 1e-12)
        order = first[np.argsort(-priority[first], kind="stable")]
        return self.take(order[:most])._replace(bar=max([self.bar, *priority[order[most:][:1]]]))

    def picks(self, heads: list[SparseGPHead], copies: np.ndarray, count: int) -> list[int]:
        """The greedy picks. Each candidate also stands for its `copies`, and for those dropped."""
        weight, beliefs = copies * np.maximum(self.bar / self.size, 1), []
        for head, rows, (epistemic, noise) in zip(heads, self.rows, self.variances, strict=True):
            process, sd = head._state.blocks()["process"], np.sqrt(epistemic)
            correlation = correlations(process, head._setup().family, rows.in_float64().query)(-1)
            beliefs.append(Belief(sd[:, None] * np.asarray(correlation) * sd, noise, weight))
        return greedy(beliefs, copies, count)


def suggest(model: keras.Model, candidates: Any, count: int) -> np.ndarray:
    """The positions of the `count` candidates whose labels would teach most as a batch, best first.

    Each pick is the one that most lowers `epistemic_variance()`, summed over all the candidates,
    given the picks before it. So they spread out, and pass over rows that are only noisy. Several
    outputs count in units of their targets' variances. For a classifier, the variance is that
    behind `probability_interval`, and counts most where a class is in the balance. Of very many
    candidates it weighs a sample of some thousands, which favours the uncertain ones, so its memory
    is bounded.

    Args:
        model: A calibrated model.
        candidates: Rows with no labels, in any form that `fit` takes and in a fixed order.
        count: How many to pick.

    >>> suggest(calibrated_model, x + 1, 5).shape
    (5,)
    """
    check_count("count", count, optional=False)
    heads = ready_heads(model)
    require_fixed_order(candidates, "a position in it would mean nothing")
    batches, reader = new_rows(model, (candidates, None, None), labelled=False), Reader.of(model)
    pool, seen = None, np.zeros((2, 0), np.int64)  # the keys and positions of the pool's candidates
    for chunks in reader.chunks(((x, None, None) for x, _, _ in batches), _MOST_NUMBERS):
        more = _Pool.of(heads, [chunks[reader.heads.index(head)] for head in heads])
        pool = more if pool is None else pool.joined(more)
        pool = pool.thinned(max(_POOL, _POOL_PER_PICK * count))
        seen = np.c_[seen, [more.key, np.unique(chunks[0].row)]]
        seen = seen[:, np.isin(seen[0], pool.key)]
    if pool is None or seen.shape[1] < count:
        raise ValueError(
            f"`count` is {count:,}, but there are {seen.shape[1]:,} candidates. Ask for fewer."
        )
    keys, positions = seen[:, np.argsort(seen[0], kind="stable")]
    starts, stops = (np.searchsorted(keys, pool.key, side) for side in ("left", "right"))
    # A very large batch is shared among pools, in proportion to their candidates.
    parts = -(-len(pool.key) // _POOL)
    copies, ranked = stops - starts, []
    for places in (np.arange(part, len(pool.key), parts) for part in range(parts)):
        share = -(-count * copies[places].sum() // copies.sum())
        for rank, pick in enumerate(places[pool.take(places).picks(heads, copies[places], share)]):
            ranked.append((rank / share, positions[starts[pick]]))
            starts[pick] += 1
    return np.array([position for _, position in sorted(ranked)[:count]])
