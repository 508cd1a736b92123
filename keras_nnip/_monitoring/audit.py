"""`audit`."""

import datetime
import warnings
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp
from numpy.typing import ArrayLike

from keras_nnip._conformal import guarantees
from keras_nnip._conformal.decisions import NO_CLASSES
from keras_nnip._conformal.groups import group_keys
from keras_nnip._core.names import is_frame
from keras_nnip._core.rows import row_keys
from keras_nnip._core.types import Array
from keras_nnip._data.frames import column_named
from keras_nnip._data.models import by_head, ready_heads
from keras_nnip._data.new_rows import new_rows
from keras_nnip._data.reader import Chunk, Labelled, Reader
from keras_nnip._format.released import FORMAT_VERSION
from keras_nnip._graph.losses import check_flags
from keras_nnip._graph.origins import origins_of
from keras_nnip._layer.checks import check_share, check_shares
from keras_nnip._layer.decided import require_deciding
from keras_nnip._layer.distribution import PredictiveNormal
from keras_nnip._layer.head import SparseGPHead
from keras_nnip._monitoring import names
from keras_nnip._monitoring.drift import InputCounts, Standard, unseen_ids
from keras_nnip._monitoring.evidence import Evidence
from keras_nnip._monitoring.judging import Asked, Entries
from keras_nnip._monitoring.outcomes import OutcomeSums
from keras_nnip._monitoring.performance import Decisions, Errors, Guesses
from keras_nnip._monitoring.result import Audit
from keras_nnip._predictive.scoring import drawn
from keras_nnip._version import __version__
from keras_nnip._warnings import UncertaintyWarning


class Seen(NamedTuple):
    """What the reader's graph returns for one head. Each position in time or space is one entry."""

    dist: PredictiveNormal
    inputs: Array  # the kernel's
    target: Array
    weight: Array
    key: Array  # a hash of the inputs
    floor: Array  # as in `Rows`; it has no columns where `Rows` has None


def _measure(labelled: Labelled) -> Seen:
    rows = labelled.rows
    key = row_keys(rows.inputs, rows.target[:, :0], labelled.head._view.wiring.raw)
    floor = rows.target[:, :0] if rows.floor is None else rows.floor
    return Seen(labelled.distribution(), rows.inputs, labelled.given, rows.weight[:, 0], key, floor)


def _counted(chunk: Chunk) -> tuple[Seen, np.ndarray]:
    """A chunk's entries and the row of each, without padding and rows of weight 0."""
    dist, keep = chunk.values.dist, np.flatnonzero(chunk.values.weight)
    if len(keep) < len(chunk.row):
        dist = dist[keep]
    return Seen(dist, *(np.asarray(each)[keep] for each in chunk.values[1:])), chunk.row[keep]


def _standard(
    model: keras.Model, head: SparseGPHead, x: object, batch: object, seen: Seen
) -> Standard:
    """`batch` is the first batch of the user's `x`, and `seen` is what the head saw of it."""
    blocks, notes, wiring = head._state.blocks(), head._state.notes(), head._view.wiring
    origins = origins_of(model, wiring, batch, np.asarray(seen.inputs))
    steps = [step for origin in origins for step in origin.steps]
    fitted = head._view.within(model, head._setup()).unchecked_parameters > 0
    fitted |= any(isinstance(step, keras.layers.TextVectorization) for step in steps)
    return Standard(
        blocks["columns"].arrays(),
        names.columns_of(wiring, origins, names.leaves_of(model, x, batch)),
        wiring.slots,
        unseen_ids(blocks, wiring.slots),
        np.asarray(blocks["reference"].novelties)[: int(blocks["reference"].count)],
        notes["rows"],
        notes["validation_rows"],
        fitted,
    )


def _plain_label(label: Hashable) -> Hashable:
    """The label as a Python value, or None if it is missing."""
    if isinstance(label, np.datetime64 | np.timedelta64) and isinstance(label.item(), int):
        label = label.astype(f"{label.dtype.kind}8[us]")
    label = label.item() if isinstance(label, np.generic) else label
    missing = str(label) in ("nan", "<NA>", "NaT") and not isinstance(label, str)
    return None if missing else label.decode() if isinstance(label, bytes) else label


def _labels(by: Any, x: Any, rows: int | None) -> np.ndarray:
    """Each row's segment. `rows` is None for a stream, whose length is not known yet."""
    if isinstance(by, str):
        column = column_named(x, by) if is_frame(x) else x.get(by) if hasattr(x, "keys") else None
        if column is None:
            raise ValueError(
                f"x has no column {by!r}, or has several. Pass `by` as a label for each row."
            )
        by = column.to_native() if is_frame(x) else column
    if isinstance(by, np.ndarray) and by.dtype.kind in "mM":
        # As objects, an array's nanoseconds would become integers.
        by = list(by.ravel() if by.shape[1:] == (1,) else by)
    labels = np.asarray(by.numpy() if tf.is_tensor(by) else by, object)
    labels = labels[:, 0] if labels.shape[1:] == (1,) else labels
    if labels.ndim != 1 or rows not in (None, len(labels)):
        raise ValueError(f"`by` must have one label for each row of x. Got shape {labels.shape}.")
    return np.frompyfunc(_plain_label, 1, 1)(labels)


def _are_groups(head: SparseGPHead, labels: np.ndarray | None) -> tuple[bool, list[str]]:
    """Whether to judge each segment as a group of `conformalize` or `track`, and a warning if not.

    `conformalize` must have been given all the labels. For `track`, any one is enough.
    """
    blocks, distinct = head._state.blocks(), list(dict.fromkeys([] if labels is None else labels))
    try:
        known = guarantees.have_own(blocks, group_keys(distinct))
    except ValueError:  # Segments may have labels that groups may not.
        return False, []
    if known.all() or not known.any() or guarantees.in_force(blocks).guarantee == "tracked":
        return bool(known.any()), []
    return False, [
        f"The segment {distinct[known.argmin()]!r} was no group of conformalize, so all segments "
        "were judged by the overall guarantee. To judge the groups' own, leave out its rows."
    ]


class _Auditor:
    """Adds up one head's figures, chunk by chunk. `labels` has each row's segment."""

    def __init__(
        self, head: SparseGPHead, standard: Standard, asked: Asked, labels: np.ndarray | None
    ) -> None:
        setup, blocks, notes = head._setup(), head._state.blocks(), head._state.notes()
        self._setup, self._standard, self._asked, self._labels = setup, standard, asked, labels
        grouped, self._group_warnings = _are_groups(head, labels)
        self._known_rows, self._repeats = blocks["reference"].inputs, np.zeros(2)
        self._guarantee, self._rows, self._censored = guarantees.in_force(blocks), 0, 0
        self._inputs, self._decisions = InputCounts(standard), Decisions(asked)
        held_out = round(self._guarantee.effective_rows or self._guarantee.conformal_rows)
        held_out = held_out or standard.validation_rows
        likelihood, outputs = setup.likelihood, setup.layout.outputs
        self._outcomes = [OutcomeSums(likelihood, asked, held_out, grouped)]
        self._performance: Errors | Guesses = Errors(notes.get("error_factors", (1, 1)))
        if likelihood.takes_logits:
            self._performance = Guesses(outputs <= 2 and not likelihood.multi_label(outputs))
            # The groups may turn out to be the classes, and then the rows are judged without them.
            self._outcomes += [OutcomeSums(likelihood, asked, held_out, False)] if grouped else []

    def _targets(self, seen: Seen) -> np.ndarray:
        """A censored target becomes a draw from above its floor (Haider et al., 2020)."""
        check_flags(~np.isposinf(seen.floor))
        if self._setup.likelihood.takes_logits and seen.target.shape[1]:
            self._setup.check_targets(tf.constant(seen.target[np.isfinite(seen.target).any(1)]))
        if not (censored := np.isfinite(seen.floor)).any():
            return seen.target
        self._censored += int(censored.sum())
        return np.where(censored, drawn(seen.dist.predictive(), seen.floor, seen.key), seen.target)

    def add(self, seen: Seen, rows: np.ndarray) -> None:
        (distinct, row), dist = np.unique(rows, return_inverse=True), seen.dist
        segment = None if self._labels is None else self._labels[rows]
        novelty, target = np.asarray(dist.novelty()), self._targets(seen)
        finite = np.isfinite(np.asarray(dist.mean()) + novelty).all(1)
        target = np.where(np.isfinite(target) & finite[:, None], target, np.nan)
        entries = Entries(dist, target, row, segment, finite, ~np.isnan(target).all(1))
        self._rows += len(distinct)
        self._repeats += self._known_rows.repeats(seen.key)
        self._inputs.add(seen.inputs.astype(float), novelty[:, 0])
        self._performance.add(entries)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UncertaintyWarning)  # The audit has its own warnings.
            self._decisions.add(entries)
            for outcomes in self._outcomes:
                outcomes.add(entries)

    def result(self, name: str) -> Audit:
        drift, of_decisions = self._inputs.verdict(self._rows), self._decisions.warnings()
        outcomes, of_groups = self._outcomes[0], self._group_warnings
        if outcomes.grouped and outcomes.segments_are_classes:
            outcomes, of_groups = self._outcomes[1], [guarantees.LABELS_AS_GROUPS]
        overall, (expected, observed) = outcomes.total.figures, self._performance.figures()
        of_groups = [] if overall.coverage is None else of_groups
        versions = {
            "keras_nnip": f"{__version__} with saved format {FORMAT_VERSION}",
            "Keras": f"{keras.version()} on {keras.backend.backend()}",
            "TensorFlow": tf.__version__,
            "TensorFlow Probability": tfp.__version__,
        }
        evidence = Evidence(
            guarantee=self._guarantee.guarantee,
            conformal_rows=self._guarantee.conformal_rows,
            by_group=outcomes.grouped,
            training_rows=self._standard.rows,
            validation_rows=self._standard.validation_rows,
            moved=drift.moved,
            curve=outcomes.curve,
            trials=outcomes.trials,
            output_coverages=outcomes.output_coverages,
            seen_before=self._known_rows.beyond_chance(*self._repeats),
            title=f"{name}, audited on {datetime.date.today()}",
            versions=tuple(versions.items()),
            by_class=self._asked.by_class,
            classes=tuple(outcomes.classes.values()),
            decisions=self._decisions.promises,
            confusion=tuple((*pair, rows) for pair, rows in self._performance.confusion.items()),
            output_rows=outcomes.output_rows,
            learnt=self._guarantee.learnt,
            censored=self._censored,
        )
        return Audit(
            rows=self._rows,
            drift_p_value=drift.p_value,
            columns=drift.columns,
            flagged=overall.flagged,
            warnings=tuple(drift.warnings + outcomes.warnings() + of_groups + of_decisions),
            level=self._asked.level,
            coverage=overall.coverage,
            score=overall.score,
            segments=outcomes.segments,
            classes={label: each.kept or 0.0 for label, each in outcomes.classes.items()},
            decisions=self._decisions.figures,
            expected=expected,
            observed=None if overall.score is None else observed,
            _classifies=self._setup.likelihood.takes_logits,
            _slight=not drift.warnings,
            _evidence=evidence,
        )


def audit(
    model: keras.Model,
    x: object,
    y: object = None,
    *,
    by: ArrayLike | None = None,
    level: float = 0.9,
    by_class: bool = False,
    errors: Sequence[float] = (),
    precisions: Sequence[float] = (),
    batch_size: int | None = None,
    steps: int | None = None,
) -> Any:
    """Tests if a batch is like the training rows, which columns moved, and if the promises hold.

    It returns an `Audit`; with several heads, a dict of them by the heads' names. It needs only the
    calibrated model, which it leaves as it is, and goes through the rows once.

    Args:
        model: A calibrated model.
        x: New rows, in any form that `fit` takes. Each counts once, unless its weight is 0.
        y: Their targets, if they are known. One that is NaN is not scored, and a censored one
            counts as a draw from `predictive()` above its value.
        by: A label for each row, or the name of a column of `x`, for figures by segment. If
            the labels are groups of `conformalize` or `track`, each is judged by its own intervals.
        level: The level of the intervals to judge, or of a classifier's sets.
        by_class: Judges the sets of `prediction_set(level, by_class=True)`.
        errors: The error rates at which to judge `accept`, such as `[0.05]`.
        precisions: The precisions at which to judge `select`, such as `[0.8]`.
        batch_size: How many rows of an array go through the model at once.
        steps: The most batches to take. Endless data needs it.

    >>> result = audit(calibrated_model, x, y, by=np.where(x[:, 0] > 0, "right", "left"))
    >>> result.columns, list(result.segments)
    ((), ['left', 'right'])
    """
    decisions = check_shares("errors", errors, 0.05), check_shares("precisions", precisions, 0.8)
    asked = Asked(check_share("level", level, 0.9), bool(by_class), *decisions)
    heads = {head.name: head for head in ready_heads(model)}
    if not all(head._state.blocks()["columns"].each.rows for head in heads.values()):
        raise ValueError(
            "This model holds no summary of its training rows to compare with: it is from a format "
            "1 file, or has seen no rows. Call keras_nnip.calibrate(model, x, y) again."
        )
    require_deciding([head._setup() for head in heads.values()], *decisions)
    classifiers = [head for head in heads.values() if head._setup().likelihood.takes_logits]
    if by_class and not classifiers:
        raise ValueError(
            "`by_class` is for a classifier's sets. This model has none: leave it out."
        )
    if by_class and not all(head._state.blocks()["conformal"].rows for head in classifiers):
        raise ValueError(NO_CLASSES)
    batches = new_rows(model, (x, y, None), batch_size, steps, beside=by)
    labels = None if by is None else _labels(by, x, batches.rows)
    reader, auditors, read = Reader.of(model, _measure), dict[str, _Auditor](), 0
    for chunks in reader.chunks(batches):
        read = chunks[0].rows_read
        if labels is not None and read > len(labels):
            break
        for head, chunk in zip(reader.heads, chunks, strict=True):
            seen, rows = _counted(chunk)
            if not len(rows):
                continue
            if y is not None and not seen.target.shape[1] and len(heads) == 1:
                raise ValueError("y has no targets for the head. Pass it as you would to fit.")
            if head.name not in auditors:
                standard = _standard(model, head, x, *chunk.first)
                auditors[head.name] = _Auditor(head, standard, asked, labels)
            auditors[head.name].add(seen, rows)
    if labels is not None and batches.rows is None and read != len(labels):
        raise ValueError(f"`by` must have one label for each row of x. Got {len(labels):,}.")
    if len(auditors) < len(heads):
        raise ValueError("There are no rows to audit: the data is empty, used up or all masked.")
    titles = {name: model.name + f" ({name})" * (len(heads) > 1) for name in heads}
    return by_head({name: auditors[name].result(titles[name]) for name in heads})
