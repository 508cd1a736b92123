"""`update`."""

from collections import ChainMap, Counter
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_nnip._conformal import guarantees
from keras_nnip._core.layout import Blocks
from keras_nnip._core.recipe import RECIPE
from keras_nnip._core.rows import Rows
from keras_nnip._core.sample import SAMPLE_SIZE, Sample, Sampler
from keras_nnip._data import passes
from keras_nnip._data.models import ready_heads
from keras_nnip._data.new_rows import new_rows
from keras_nnip._data.reader import Reader, distribution_of
from keras_nnip._data.workers import Workers, together
from keras_nnip._gp.sparse import Sums
from keras_nnip._inference import diagnostics, ranges, steps
from keras_nnip._inference.offsets import followed_counts, rest_setup
from keras_nnip._inference.steps import statistics_of
from keras_nnip._layer.head import SparseGPHead
from keras_nnip._layer.state import Vectors
from keras_nnip._predictive.location_scale import LocationScale
from keras_nnip._predictive.tails import wild_totals
from keras_nnip._predictive.update import Absorber, Arrival
from keras_nnip._screening import contradiction, outliers


class _NewRows:
    """One head's new rows: a sample, and the smoother's sums once they outgrow that sample."""

    def __init__(self, absorber: Absorber | None) -> None:
        self._absorber, self._waiting = absorber, list[Rows]()
        self._sampler: Sampler | None = None
        self._sums: Sums | None = None

    def add(self, rows: Rows) -> None:
        self._sampler = passes.grown(self._sampler, rows)
        if self._sampler.seen > SAMPLE_SIZE and self._waiting:
            self._sum_waiting()
        self._waiting.append(rows)

    def _sum_waiting(self) -> None:
        waiting, self._waiting = self._waiting, []
        if self._absorber:
            more = self._absorber.sums(Rows.concat(waiting))
            self._sums = self._sums.plus(more) if self._sums else more

    def pooled(self, workers: Workers) -> tuple[Sample, Sums | None]:
        assert self._sampler is not None
        sample = workers.sample(self._sampler)
        if sample.is_whole:
            return sample, None
        self._sum_waiting()
        return sample, workers.total(self._sums)


def _contradictions(head: SparseGPHead, blocks: Blocks, rows: Rows) -> tuple[np.ndarray, float]:
    """The sum of `contradiction.count` over some of the familiar rows, and their number."""
    rows = rows.take(np.arange(0, rows.size, 1 + rows.size // RECIPE.rows.costly))
    dist = distribution_of(head, rows)
    familiar = np.asarray(dist.novelty())[:, 0] <= head._state.notes()["usual_novelty"]
    # A GP that has found no signal gives every row the same novelty.
    familiar &= np.asarray(dist._part("gp")["excess_share"])[:, 0] < 0.1
    scale = blocks["process"].features.target_scale
    predictive = dist.predictive()
    target = tf.constant(rows.closest(predictive._at_score(0.0)))
    beyond = contradiction.count(predictive, target, scale, guarantees.widening(blocks))
    return beyond[familiar].sum(0, float), float(familiar.sum())


def _with_tails(blocks: Blocks, wild: np.ndarray, sample: Sample) -> dict[str, object]:
    """Adds the new wild targets to the tails, if the head has counted those from the start."""
    block = blocks["predictive"]
    if not isinstance(block, LocationScale) or not np.any(block.tails.rows):
        return {}
    known = sample.seen * np.mean(~sample.rows.missing, 0)
    tails = block.tails.plus(wild, known + wild[0].sum(0).max())
    return {"predictive": block._replace(tails=tails)}


def _updated(
    head: SparseGPHead,
    blocks: Blocks,
    added: Sums,
    sample: Sample,
    sums: Sums | None,
    weighted: bool,
    wild: np.ndarray,
    missing: np.ndarray,
) -> Vectors:
    """`wild` are the `wild_totals` of the targets that were set aside."""
    state, setup, rows = head._state, head._setup(), sample.rows.in_float64()
    stamp, notes, before = state.stamp(), state.notes(), blocks["statistics"].rows
    if not weighted:
        average = before / notes["rows"] / blocks["process"].features.weight_scale
        added, rows = added.times(average), rows._replace(weight=rows.weight * average)
        sums = sums and sums.times(average)
    hashes = blocks["reference"].training, blocks["reference"].validation
    fresh = not any(each.beyond_chance(*each.repeats(rows.key)) for each in hashes)
    arrival = Arrival(sample._replace(rows=rows), sums, notes["rows"], fresh)
    new = steps.update(rest_setup(setup), blocks, added, arrival)
    if (left_out := new.pop("left_out", None)) and blocks["counts"]:
        new["counts"] = followed_counts(setup, ChainMap(new, blocks), arrival, *left_out)  # type: ignore[arg-type]
    new |= _with_tails(ChainMap(new, blocks), wild, sample)  # type: ignore[arg-type]
    new |= dict.fromkeys(guarantees.ENDED_BY_UPDATE)
    notes["rows"] += sample.seen
    if missing.any():
        notes["missing"] = (missing + (notes.get("missing") or 0)).tolist()
    if "reference" in new:
        notes["usual_novelty"] = new["reference"].usual_novelty
        share = sample.seen / notes["rows"]
        new["reference"] = new["reference"].having_seen(sample, head._view.wiring.raw, share)
    # The surer the GP, the more of its variance is rounding error.
    error = stamp.float32_error * float(1 + added.rows / before)
    new["stamp"] = stamp._replace(rows=notes["rows"], float32_error=error)
    return state.packed(setup, new, notes)


def update(
    model: keras.Model,
    x: Any,
    y: Any = None,
    *,
    sample_weight: Any = None,
    batch_size: int | None = None,
    steps: int | None = None,
) -> None:
    """Folds new rows into a calibrated model's statistics, without the old rows.

    The network stays. The centre, the scale and the edges of `predictive()` follow the rows, and
    so does the Normal's variance. Arguments are as for `calibrate`. Weights are in the units of its
    weights; with none, each row counts as an average one. Wild values are set aside, and a
    guarantee from `conformalize` ends; both warn.
    It refuses targets that the head plainly contradicts at familiar inputs.

    >>> far = x[:1] + 3
    >>> before = calibrated_model(far).novelty()
    >>> update(calibrated_model, far, np.zeros(1))
    >>> bool(calibrated_model(far).novelty() < before)
    True
    """
    with together(model) as workers:
        old = {head: head._state.blocks() for head in ready_heads(model)}
        if not all(head._state.stamp().rows for head in old):
            raise ValueError("This head has seen no rows to add to. Call keras_nnip.calibrate.")
        batches = new_rows(model, (x, y, sample_weight), batch_size, steps)
        reader, wild = Reader.of(model), Counter[str]()
        new = {head: _NewRows(Absorber.of(rest_setup(head._setup()), old[head])) for head in old}

        def summand(i: int, rows: Rows) -> tuple[Sums, tuple, np.ndarray, np.ndarray]:
            head, missing, rows = reader.heads[i], rows.missing.sum(0), rows.informative()
            judged = (
                ()
                if head._setup().likelihood.takes_logits
                else _contradictions(head, old[head], rows)
            )
            process, raw = old[head]["process"], head._view.wiring.raw
            rows = rows if rows.offsets is None else old[head]["exposure"].removed(rows)
            rows, found, jumps = outliers.without_wild_in_update(head._setup(), process, raw, rows)
            wild.update(found)
            setup = rest_setup(head._setup())
            rows = ranges.filled(rows, ranges.from_fit(setup, old[head]))
            new[head].add(rows)
            tails = np.zeros((2, 2, setup.layout.variances))
            tails += wild_totals(jumps, setup.likelihood.counts)
            return statistics_of(setup, process.features, rows), judged, tails, missing

        totals, results = passes.sums(reader, batches, workers, summand), {}
        more = "If they show a real change, calibrate again, or call `track`."
        warnings = [f"{diagnostics.set_aside(wild)} {more}"] if wild else []
        # A slip or two that was set aside is no contradiction.
        slips = float(workers.total(np.float64(wild.total())))
        slips *= slips <= RECIPE.rows.lone
        for head, (added, judged, *counts) in zip(reader.heads, totals, strict=True):
            if judged:
                beyond, familiar = map(np.asarray, judged)
                contradiction.require_agreement(beyond - slips, float(familiar))
            sample, sums = new[head].pooled(workers)
            if not sample.seen:
                continue
            given: Any = added, sample, sums, batches.weighted, *map(np.asarray, counts)
            results[head._state] = _updated(head, old[head], *given)
            warnings += guarantees.ending(old[head], "update")
        if not results and not wild and any(np.any(total[-1]) for total in totals):
            raise ValueError("Every target is NaN, so there is nothing to add. Pass known ones.")
        workers.commit(results, warnings)
