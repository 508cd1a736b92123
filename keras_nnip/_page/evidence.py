"""What `audit` keeps for the page, beside the public figures. Pickles hold these names."""

from collections.abc import Hashable
from typing import NamedTuple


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
    """On the reliability curve."""

    promised: float
    happened: float
    rows: float


class Trial(NamedTuple):
    """What is behind a coverage."""

    rows: float  # independent ones
    size: float | None = None  # the intervals' mean width, or the sets' mean size
    open: float = 0  # the share of them that rule nothing out


class Evidence(NamedTuple):
    guarantee: str | None  # as in `Report`
    conformal_rows: int
    by_group: bool  # whether each segment was judged by its own guarantee or factors
    training_rows: int
    validation_rows: int
    moved: tuple[Moved, ...]
    curve: tuple[Point, ...]
    trials: tuple[Trial, ...]  # overall, and then by segment
    output_coverages: tuple[float, ...]
    seen_before: bool  # whether more rows repeat those of the calibration than chance would give
    title: str  # the model, and the day
    versions: tuple[tuple[str, str], ...]
