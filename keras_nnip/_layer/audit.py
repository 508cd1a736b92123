"""`Audit`."""

import importlib.util
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

from keras_nnip._page.evidence import Evidence
from keras_nnip._page.render import render
from keras_nnip._page.text import as_json, label_text

FLAG_LEVEL = 0.05
_SEGMENTS_SHOWN = 20


class Segment(NamedTuple):
    """The figures of `Audit` for the rows that share one label of `by`."""

    rows: int
    flagged: float
    coverage: float | None
    score: float | None


@dataclass(frozen=True)
class Audit:
    """How a batch compares with the training rows, and how the error bars held on it. Print it.

    Attributes:
        rows: How many the batch has.
        drift_p_value: Of "these rows are drawn like the training rows". It takes the rows to be
            independent, which neighbours in a time series are not.
        columns: Those that have NaN, or moved by enough to matter, most first: names where there
            are any, and else positions.
        flagged: The share of the rows with `p_value() <= 0.05`. About 5% is usual.
        warnings: What is amiss, in plain words. They are not raised.
        level: That of the intervals or sets.
        coverage: The share of the targets inside them. None without `y`. For a multi-label model
            it is the recall that `conformalize` has promised, and None without that.
        score: The mean CRPS of `predictive()`, or a classifier's NLL. Lower is better.
        segments: For each label of `by`, its `rows`, `flagged`, `coverage` and `score`.

    >>> stuck = x * [1, 1, 0]
    >>> result = audit(calibrated_model, stuck)
    >>> result.columns, result.drift_p_value < 0.001
    ((2,), True)
    """

    rows: int
    drift_p_value: float
    columns: tuple[Hashable, ...]
    flagged: float
    warnings: tuple[str, ...]
    level: float
    coverage: float | None = None
    score: float | None = None
    segments: Mapping[Hashable, Segment] = field(default_factory=dict)
    _classifies: bool = field(default=False, repr=False)  # pickles hold this name
    _slight: bool = field(default=False, repr=False)  # whether no difference is large enough
    _evidence: Evidence | None = field(default=None, repr=False, compare=False)

    def to_dict(self) -> dict[str, Any]:
        """The fields as plain values that strict JSON takes. The segments' labels become text."""
        return as_json({f.name: getattr(self, f.name) for f in fields(self) if f.repr})

    def to_html(self) -> str:
        """A page for whoever signs the model off: one file, with no scripts and nothing fetched.

        It needs the extra `plots`. A notebook shows it when a cell ends in an `Audit`.

        >>> page = audit(calibrated_model, x, y).to_html()
        >>> _ = (tmp_path / "audit.html").write_text(page)
        """
        return render(self)

    def _repr_html_(self) -> str | None:
        return self.to_html() if importlib.util.find_spec("jinja2") else None

    def _drift_sentence(self) -> str:
        p = self.drift_p_value
        verdict = "unlike" if p <= FLAG_LEVEL else "not measurably unlike"
        shown = "p < 0.0001" if p < 1e-4 else f"p = {p:.2g}"
        but = ", but by too little to matter" * (p <= FLAG_LEVEL and self._slight)
        return f"This batch of {self.rows:,} is {verdict} the training rows ({shown}){but}."

    def _outcomes(self, of: "Audit | Segment") -> list[str]:
        kind, score = ("sets", "NLL") if self._classifies else ("intervals", "CRPS")
        held = f"the {100 * self.level:g}% {kind} hold {of.coverage or 0:.1%} of the targets"
        figures = [(held, of.coverage), (f"the {score} is {of.score or 0:.4g}", of.score)]
        return [text for text, figure in figures if figure is not None]

    def __str__(self) -> str:
        lines = [self._drift_sentence()]
        if self.columns:
            names = ", ".join(map(label_text, self.columns[:10]))
            names += ", ..." * (len(self.columns) > 10)
            lines += [f"Columns that moved, most first: {names}"]
        lines += [f"Rows flagged as unusual: {self.flagged:.1%} (about 5% is usual)"]
        if outcomes := self._outcomes(self):
            lines += [f"Overall, {', and '.join(outcomes)}."]
        for label, each in list(self.segments.items())[:_SEGMENTS_SHOWN]:
            parts = [f"{each.rows:,} rows", f"{each.flagged:.1%} flagged", *self._outcomes(each)]
            lines += [f"  {label_text(label)}: {', '.join(parts)}"]
        if len(self.segments) > _SEGMENTS_SHOWN:
            lines += [f"  ... and {len(self.segments) - _SEGMENTS_SHOWN:,} more in `segments`"]
        return "\n".join([*lines, *(f"Warning: {warning}" for warning in self.warnings)])
