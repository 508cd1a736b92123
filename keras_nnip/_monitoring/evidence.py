"""What `audit` finds. Pickles name these classes, and hold the tuples' fields in this order."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

FLAG_LEVEL = 0.05  # the p-value up to which a row, a column or a batch counts as unusual


class Segment(NamedTuple):
    """The figures of `Audit` for the rows that share one label of `by`."""

    rows: int
    flagged: float
    coverage: float | None
    score: float | None


class Bar(NamedTuple):
    """A range of a column's values, or a category, with its shares of the rows."""

    label: str
    training: float
    batch: float


class Moved(NamedTuple):
    column: Hashable
    how: str  # what follows the column's name in a sentence
    bars: tuple[Bar, ...]


class Point(NamedTuple):
    """A point of the reliability curve."""

    promised: float
    happened: float
    rows: float


class Trial(NamedTuple):
    """The rows and the intervals or sets on which a coverage was measured."""

    rows: float  # how many independent rows
    size: float | None = None  # the intervals' mean width, or the sets' mean size
    open: float = 0  # the share of them that rule nothing out


class Promise(NamedTuple):
    """The claim that a set or interval holds, or a decision is right, in `level` of the rows."""

    name: str
    level: float
    kept: float | None  # the share of the rows in which that was so
    rows: float  # how many independent rows tested it
    taken: float  # the share of all the rows that the claim is about


class Evidence(NamedTuple):
    """What the page shows beyond the public fields of `Audit`."""

    guarantee: str | None  # as in `Report`
    conformal_rows: int
    by_group: bool  # whether each segment was judged by its own guarantee or factors
    training_rows: int
    validation_rows: int
    moved: tuple[Moved, ...]
    curve: tuple[Point, ...]
    trials: tuple[Trial, ...]  # that of all the rows, and then each segment's
    output_coverages: tuple[float | None, ...]
    seen_before: bool  # whether more rows repeat those of the calibration than chance would give
    title: str  # the model's name and the date
    versions: tuple[tuple[str, str], ...]
    by_class: bool = False
    classes: tuple[Promise, ...] = ()
    decisions: tuple[Promise, ...] = ()
    confusion: tuple[tuple[int, int, int], ...] = ()  # a true class, the network's, and their rows
    output_rows: tuple[float, ...] = ()  # how many independent rows have a target for each output
    learnt: bool = False  # whether the weights of a "weighted" guarantee were learnt
    censored: int = 0  # how many targets were censored


@dataclass(frozen=True)
class Findings:
    """The fields of `Audit`, which documents them. They are apart so that the page can use them."""

    rows: int
    drift_p_value: float
    columns: tuple[Hashable, ...]
    flagged: float
    warnings: tuple[str, ...]
    level: float
    coverage: float | None = None
    score: float | None = None
    segments: Mapping[Hashable, Segment] = field(default_factory=dict)
    classes: Mapping[int, float] = field(default_factory=dict)
    decisions: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    expected: Mapping[str, float | None] = field(default_factory=dict)
    observed: Mapping[str, float | None] | None = None
    _classifies: bool = field(default=False, repr=False)
    _slight: bool = field(default=False, repr=False)  # whether any drift is too small to matter
    _evidence: Evidence | None = field(default=None, repr=False, compare=False)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Fields that a pickle lacks get their defaults."""
        Findings.__init__(self, **state)

    def _censoring_sentence(self) -> str:
        count = self._evidence.censored if self._evidence else 0
        return bool(count) * (
            f"{count:,} targets are censored. Each counts as the model's own guess above its "
            "value, so these figures lean towards the model."
        )

    def _drift_sentence(self) -> str:
        p = self.drift_p_value
        verdict = "unlike" if p <= FLAG_LEVEL else "not measurably unlike"
        shown = "p < 0.0001" if p < 1e-4 else f"p = {p:.2g}"
        but = ", but by too little to matter" * (p <= FLAG_LEVEL and self._slight)
        return f"This batch of {self.rows:,} is {verdict} the training rows ({shown}){but}."
