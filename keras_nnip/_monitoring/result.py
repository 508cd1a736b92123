"""`Audit`."""

import importlib.util
import sys
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from keras_nnip._core.text import as_json, label_text
from keras_nnip._monitoring import evidence
from keras_nnip._monitoring.evidence import Findings, Segment
from keras_nnip._monitoring.page.render import render

_MOST_LINES, _MOST_IN_LINE = 20, 10  # how many items of a list are printed

# The pickles of earlier releases look for these classes under these modules' names.
sys.modules["keras_nnip._layer.audit"] = sys.modules[__name__]
sys.modules["keras_nnip._page"] = sys.modules["keras_nnip._page.evidence"] = evidence


def _figures(figures: Mapping[str, float | None]) -> str:
    return ", ".join(f"{name} {value:.4g}" for name, value in figures.items() if value is not None)


class Audit(Findings):
    """How a batch compares with the training rows, and how the error bars held on it. Print it.

    Attributes:
        rows: How many rows the batch has.
        drift_p_value: The p-value of "these rows are drawn like the training rows". The test takes
            the rows to be independent, which neighbours in a time series are not.
        columns: The columns that have NaN, or moved by enough to matter, the worst first. They are
            given by name, or by position if they have no names.
        flagged: The share of the rows with `p_value() <= 0.05`. About 5% is usual.
        warnings: What is amiss, in plain words. They are not raised.
        level: The level of the intervals or sets that were judged.
        coverage: The share of the targets inside them. None without `y`. For a multi-label model
            it is the sets' recall, and None for sets that have no threshold.
        score: The mean CRPS of `predictive()`, or a classifier's NLL. Lower is better.
        segments: For each label of `by`, its `rows`, `flagged`, `coverage` and `score`.
        classes: For each class that `y` has, the share of its rows whose set holds it.
        decisions: For names such as "accept_5" and "select_80", the share of the rows `"taken"`,
            and how often those were `"right"`. For `select` each is a tuple, by class. `"right"`
            is None where no row with a target was taken.
        expected: How good the head expects the network's own prediction to be on these rows, which
            needs no `y`: "rmse" and "mae"; or "accuracy", and for two classes the "precision" and
            "recall" of class 1. It takes targets to depend on the inputs as they did.
        observed: The same figures measured on `y`, or None without it. Two classes also have "auc".

    >>> stuck = x * [1, 1, 0]
    >>> result = audit(calibrated_model, stuck)
    >>> result.columns, result.drift_p_value < 0.001
    ((2,), True)
    """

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

    def _outcomes(self, of: "Audit | Segment") -> list[str]:
        kind, score = ("sets", "NLL") if self._classifies else ("intervals", "CRPS")
        held = f"the {100 * self.level:g}% {kind} hold {of.coverage or 0:.1%} of the targets"
        figures = [(held, of.coverage), (f"the {score} is {of.score or 0:.4g}", of.score)]
        return [text for text, figure in figures if figure is not None]

    def __str__(self) -> str:
        lines = [self._drift_sentence()]
        if self.columns:
            names = ", ".join(map(label_text, self.columns[:_MOST_IN_LINE]))
            names += ", ..." * (len(self.columns) > _MOST_IN_LINE)
            lines += [f"Columns that moved, most first: {names}"]
        lines += [f"Rows flagged as unusual: {self.flagged:.1%} (about 5% is usual)"]
        if outcomes := self._outcomes(self):
            lines += [f"Overall, {', and '.join(outcomes)}."]
        lines += filter(None, [self._censoring_sentence()])
        if self.classes:
            worst = sorted(self.classes.items(), key=lambda item: item[1])[:_MOST_IN_LINE]
            shown = ", ".join(f"{coverage:.1%} of class {label}" for label, coverage in worst)
            lines += [f"The sets hold {shown}{' and more' * (len(self.classes) > len(worst))}."]
        for label, each in list(self.segments.items())[:_MOST_LINES]:
            parts = [f"{each.rows:,} rows", f"{each.flagged:.1%} flagged", *self._outcomes(each)]
            lines += [f"  {label_text(label)}: {', '.join(parts)}"]
        if len(self.segments) > _MOST_LINES:
            lines += [f"  ... and {len(self.segments) - _MOST_LINES:,} more in `segments`"]
        for name, figures in {"Expected": self.expected, "Observed": self.observed}.items():
            lines += [f"{name} of the network: {_figures(figures)}."] if figures else []
        decisions = self._evidence.decisions if self._evidence else ()
        for name, _, right, _, taken in decisions[:_MOST_LINES]:
            outcome = "" if right is None else f", and is right on {right:.1%} of those"
            lines += [f"{name} takes {taken:.1%} of the rows{outcome}."]
        return "\n".join([*lines, *(f"Warning: {warning}" for warning in self.warnings)])
