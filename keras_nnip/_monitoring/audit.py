"""`audit`."""

import datetime
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp

from keras_nnip._conformal import guarantees
from keras_nnip._conformal.decisions import NO_CLASSES
from keras_nnip._conformal.groups import group_keys
from keras_nnip._core.names import is_frame
from keras_nnip._core.rows import row_keys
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
from keras_nnip._monitoring.decisions import DecisionSums
from keras_nnip._monitoring.drift import InputCounts, Standard
from keras_nnip._monitoring.evidence import Evidence
from keras_nnip._monitoring.judging import Asked
from keras_nnip._monitoring.outcomes import OutcomeSums
from keras_nnip._monitoring.performance import Errors, Guesses
from keras_nnip._monitoring.result import Audit
from keras_nnip._predictive.scoring import drawn
from keras_nnip._version import __version__
from keras_nnip._warnings import UncertaintyWarning


class Seen(NamedTuple):
    """One head on some rows. Each position in time or space has an entry."""

    dist: PredictiveNormal
    inputs: Any
    target: Any
    weight: Any
    key: Any  # a hash of the inputs
    floor: Any  # as in `Rows`, or with no columns


def _measure(labelled: Labelled) -> Seen:
    rows = labelled.rows
    key = row_keys(rows.inputs, rows.target[:, :0], labelled.head._view.wiring.raw)
    floor = rows.target[:, :0] if rows.floor is None else rows.floor
    return Seen(labelled.distribution(), rows.inputs, labelled.given, rows.weight[:, 0], key, floor)


def _counted(chunk: Chunk) -> tuple[Seen, np.ndarray]:
    """The entries and their rows, less the padding and the rows of weight 0."""
    dist, keep = chunk.values.dist, np.flatnonzero(chunk.values.weight)
    if len(keep) < len(chunk.row):
        dist = dist[keep]
    return Seen(dist, *(np.asarray(each)[keep] for each in chunk.values[1:])), chunk.row[keep]


def _standard(model: keras.Model, head: SparseGPHead, x: Any, batch: Any, seen: Seen) -> Standard:
    blocks, notes, wiring = head._state.blocks(), head._state.notes(), head._view.wiring
    origins = origins_of(model, wiring, batch, np.asarray(seen.inputs))
    leaves = names.leaves_of(model, x, batch)
    unseen = [
        np.asarray(blocks["process"].features.categories.unseen)[slot.vocabulary]
        for slot in wiring.slots
    ]
    steps = [step for origin in origins for step in origin.steps]
    fitted = head._view.within(model, head._setup()).unchecked_parameters > 0
    fitted |= any(isinstance(step, keras.layers.TextVectorization) for step in steps)
    reference = blocks["reference"]
    return Standard(
        blocks["columns"].arrays(),
        names.columns_of(wiring, origins, leaves),
        wiring.slots,
        unseen,
        np.asarray(reference.novelties)[: int(reference.count)],
        notes["rows"],
        notes["validation_rows"],
        fitted,
    )


def _labels(by: Any, x: Any, rows: int | None) -> np.ndarray | None:
    if by is None:
        return None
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
    if labels.ndim != 1 or len(labels) != (len(labels) if rows is None else rows):
        raise ValueError(f"`by` must have one label for each row of x. Got shape {labels.shape}.")

    def plain(label: Any) -> Any:
        if isinstance(label, np.datetime64 | np.timedelta64) and isinstance(label.item(), int):
            label = label.astype(f"{label.dtype.kind}8[us]")
        label = label.item() if isinstance(label, np.generic) else label
        missing = str(label) in ("nan", "<NA>", "NaT") and not isinstance(label, str)
        return None if missing else label.decode() if isinstance(label, bytes) else label

    return np.frompyfunc(plain, 1, 1)(labels)


def _are_groups(head: SparseGPHead, labels: np.ndarray | None) -> tuple[bool, list[str]]:
    """Whether `conformalize` was given all these labels, or `track` any; and the warnings."""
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


def _versions() -> tuple[tuple[str, str], ...]:
    return (
        ("keras_nnip", f"{__version__} with saved format {FORMAT_VERSION}"),
        ("Keras", f"{keras.version()} on {keras.backend.backend()}"),
        ("TensorFlow", tf.__version__),
        ("TensorFlow Probability", tfp.__version__),
    )


class _Auditor:
    """One head's tallies."""

    def __init__(self, head: SparseGPHead, standard: Standard, asked: Asked, labels: Any) -> None:
        setup, blocks, notes = head._setup(), head._state.blocks(), head._state.notes()
        self._setup, self._asked, self._labels = setup, asked, labels
        grouped, self._notes = _are_groups(head, labels)
        self._known, self._repeats = blocks["reference"].inputs, np.zeros(2)
        self._standard, self._guarantee = standard, guarantees.in_force(blocks)
        self._inputs, self._decisions, self._rows = InputCounts(standard), DecisionSums(asked), 0
        held_out = round(self._guarantee.effective_rows or self._guarantee.conformal_rows)
        checked = held_out or standard.validation_rows
        self._censored, outputs = 0, setup.layout.outputs
        self._outcomes = [OutcomeSums(setup, asked, checked, grouped)]
        self._performance: Errors | Guesses = Errors(notes.get("error_factors", (1, 1)))
        if setup.likelihood.takes_logits:
            self._performance = Guesses(outputs <= 2 and not setup.likelihood.multi_label(outputs))
            # Only all the rows can tell whether the groups are the labels.
            self._outcomes += [OutcomeSums(setup, asked, checked, False)] if grouped else []

    def _targets(self, seen: Seen) -> np.ndarray:
        """A censored one is a draw from above its floor (Haider et al., 2020)."""
        check_flags(~np.isposinf(seen.floor))
        if self._setup.likelihood.takes_logits and seen.target.shape[1]:
            self._setup.check_targets(tf.constant(seen.target[np.isfinite(seen.target).any(1)]))
        if not (censored := np.isfinite(seen.floor)).any():
            return seen.target
        self._censored += int(censored.sum())
        return np.where(censored, drawn(seen.dist.predictive(), seen.floor, seen.key), seen.target)

    def add(self, seen: Seen, rows: np.ndarray) -> None:
        (distinct, row), dist = np.unique(rows, return_inverse=True), seen.dist
        labels = None if self._labels is None else self._labels[rows]
        novelty, target = np.asarray(dist.novelty()), self._targets(seen)
        sound = np.isfinite(np.asarray(dist.mean()) + novelty).all(1)
        target = np.where(np.isfinite(target) & sound[:, None], target, np.nan)
        scored = ~np.isnan(target).all(1)
        self._rows += len(distinct)
        self._repeats += self._known.repeats(seen.key)
        self._inputs.add(seen.inputs.astype(float), novelty[:, 0])
        self._performance.add(dist, target, sound, scored)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UncertaintyWarning)  # The audit has its own words.
            self._decisions.add(dist, target, row, scored)
            for outcomes in self._outcomes:
                outcomes.add(dist, target, row, labels, sound, scored)

    def result(self, name: str) -> Audit:
        drift, outcomes, notes = self._inputs.verdict(self._rows), self._outcomes[0], self._notes
        if outcomes.grouped and outcomes.segments_are_classes:
            outcomes, notes = self._outcomes[1], [guarantees.LABELS_AS_GROUPS]
        overall, (expected, observed) = outcomes.overall, self._performance.figures()
        found = drift.warnings + outcomes.warnings() + ([] if overall.coverage is None else notes)
        found += self._decisions.warnings()
        evidence = Evidence(
            *self._guarantee[:2],
            outcomes.grouped,
            self._standard.rows,
            self._standard.validation_rows,
            drift.moved,
            outcomes.curve,
            outcomes.trials,
            outcomes.output_coverages,
            self._known.beyond_chance(*self._repeats),
            f"{name}, audited on {datetime.date.today()}",
            _versions(),
            self._asked.by_class,
            tuple(outcomes.classes.values()),
            self._decisions.promises,
            tuple((*pair, rows) for pair, rows in self._performance.confusion.items()),
            outcomes.output_rows,
            self._guarantee.learnt,
            self._censored,
        )
        return Audit(
            rows=self._rows,
            drift_p_value=drift.p_value,
            columns=drift.columns,
            flagged=overall.flagged,
            warnings=tuple(found),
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


def _require_classes(heads: list[SparseGPHead]) -> None:
    """For `by_class`."""
    classifiers = [head for head in heads if head._setup().likelihood.takes_logits]
    if not classifiers:
        raise ValueError(
            "`by_class` is for a classifier's sets. This model has none: leave it out."
        )
    if not all(head._state.blocks()["conformal"].rows for head in classifiers):
        raise ValueError(NO_CLASSES)


def audit(
    model: keras.Model,
    x: Any,
    y: Any = None,
    *,
    by: Any = None,
    level: float = 0.9,
    by_class: bool = False,
    errors: Sequence[float] = (),
    precisions: Sequence[float] = (),
    batch_size: int | None = None,
    steps: int | None = None,
) -> Any:
    """Is this batch like the training rows, which columns moved, and do the promises hold?

    It returns an `Audit`; with several heads, a dict of them by the heads' names. It needs only the
    calibrated model, which it leaves as it is, and goes through the rows once.

    Args:
        model: A calibrated model.
        x: New rows, in any form that `fit` takes. Each counts once, unless its weight is 0.
        y: Their targets, if they are known. One that is NaN is not scored, and a censored one
            counts as a draw from `predictive()` above its value.
        by: A label for each row, or the name of a column of `x`, for figures by segment. If
            the labels are groups of `conformalize` or `track`, each is judged by its own intervals.
        level: Of the intervals, or of a classifier's sets.
        by_class: Judges the sets of `prediction_set(level, by_class=True)`.
        errors: For 0.05, judges `accept(0.05)`.
        precisions: For 0.8, judges `select(0.8)`.
        batch_size: For arrays.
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
    if by_class:
        _require_classes(list(heads.values()))
    batches = new_rows(model, (x, y, None), batch_size, steps, beside=by)
    labels, auditors = _labels(by, x, batches.rows), dict[str, _Auditor]()
    reader, read = Reader.of(model, _measure), 0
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
