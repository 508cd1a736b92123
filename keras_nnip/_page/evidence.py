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


class Evidence(NamedTuple):
    guarantee: str | None  # as in `Report`
    conformal_rows: int
    by_group: bool  # whether each segment was judged by its own guarantee or factors
    training_rows: int
    validation_rows: int
    moved: tuple[Moved, ...]
    curve: tuple[Point, ...]
    tried: tuple[float, ...]  # the independent rows behind the coverage: overall, then by segment
    versions: tuple[tuple[str, str], ...]
