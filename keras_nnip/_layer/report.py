"""A calibration's figures, and what they mean in plain words."""

import math
from dataclasses import dataclass

from keras_nnip._math.summary import Summary

_USEFUL_SHARE = 0.5
_FEW_ROWS = 50
_FEW_VALIDATION_ROWS = 30
# Weights can hide about their number's share of the noise. At this share, coverage nears 90%.
_SAFE_WEIGHTS_A_ROW = 0.25


@dataclass(frozen=True)
class Report:
    """How a calibration went. Print it.

    Validation figures are None without validation rows, and coverage is None for a classifier.
    The baseline is the best constant variance, or a classifier's own probabilities.

    >>> summary = report(calibrated_model)
    >>> summary.rows, summary.warnings
    (200, ())
    """

    rows: int
    validation_rows: int
    noise_sd: tuple[float, ...]
    explained: float
    usual_novelty: float
    nll: float | None
    coverage: float | None
    baseline_nll: float | None
    baseline_coverage: float | None
    warnings: tuple[str, ...]

    def __str__(self) -> str:
        checked = (
            f"{self.validation_rows:,} validation rows"
            if self.validation_rows
            else "no validation rows"
        )
        lines = [
            f"Calibrated on {self.rows:,} rows, with {checked}."
            if self.rows
            else "From the weights alone."
        ]
        if self.noise_sd:
            shown = ", ".join(f"{sd:.3g}" for sd in self.noise_sd[:5])
            lines += [f"Noise sd: {shown}{', ...' * (len(self.noise_sd) > 5)}"]
        lines += [f"Share of the prior explained: {self.explained:.1%}"]
        lines += [f"Novelty of ordinary rows: 95% are below {self.usual_novelty:.3g}"]
        if self.nll is not None:
            baseline = "constant variance" if self.noise_sd else "the network alone"
            lines += [f"Validation NLL: {self.nll:.3f} ({baseline}: {self.baseline_nll:.3f})"]
        if self.coverage is not None:
            constant = f"constant variance: {self.baseline_coverage:.1%}"
            lines += [f"Validation rows in the 95% interval: {self.coverage:.1%} ({constant})"]
        return "\n".join([*lines, *(f"Warning: {warning}" for warning in self.warnings)])


def grave_warnings(summary: Summary, method: str) -> list[str]:
    """Those that calibration raises as Python warnings, since nobody may read the report."""
    found = []
    if method != "full" and summary.explained < _USEFUL_SHARE:
        found += [
            f"The units explain only {float(summary.explained):.1%} of the prior variance, so "
            f'method="{method}" is no better than a constant variance here. Use method="full".'
        ]
    if not summary.rows:
        found += [
            "With no data, the error bars show only where the units leave gaps: their size is a "
            "guess, and they have no fitted noise. Call keras_nnip.calibrate(model, x, y)."
        ]
    if summary.validation_refused:
        found += [
            "Most of the validation rows are training rows, which would make the error bars too "
            "narrow, so none was used. Pass rows that the network was not trained on."
        ]
    held_out, rows = float(summary.validation_rows), int(summary.distinct_rows)
    # The other methods count the last two layers too, whose fit the leverage partly corrects.
    safe = rows * (_SAFE_WEIGHTS_A_ROW if method == "full" else 1)
    if summary.unchecked_parameters > safe > 0 and held_out < _FEW_VALIDATION_ROWS:
        found += [
            f"The error bars may be too narrow: {int(summary.unchecked_parameters):,} weights "
            f"that the head cannot see past could have memorised much of the {rows:,} training "
            f"rows. Pass at least {_FEW_VALIDATION_ROWS} other rows as validation_data (or use "
            "validation_split in fit)."
        ]
    # A classifier has neither figure.
    if summary.baseline_coverage and summary.coverage < 0.93 - 2 * math.sqrt(0.05 / held_out):
        found += [
            f"The 95% intervals hold only {float(summary.coverage):.0%} of the validation rows: "
            "they are too narrow. Pass more validation rows, or look for outliers."
        ]
    return found


def _other_warnings(summary: Summary) -> list[str]:
    found, held_out = [], float(summary.validation_rows)
    if 0 < summary.distinct_rows < _FEW_ROWS:
        found += [f"{int(summary.distinct_rows)} different rows are too few to calibrate well on."]
    if summary.misfit > 10:
        found += [
            "The network predicts these targets far worse than their mean would. Check that they "
            "are in the units that it was trained on."
        ]
    if held_out and summary.nll > summary.baseline_nll + 0.03 + 1 / math.sqrt(held_out):
        found += [
            "On the validation rows the error bars score worse than the baseline. Look for "
            "outliers, or for a difference between those rows and the training rows."
        ]
    return found


def make_report(summary: Summary, method: str, likelihood: str) -> Report:
    regression, validated = likelihood == "gaussian", bool(summary.validation_rows)
    return Report(
        rows=int(summary.rows),
        validation_rows=int(summary.validation_rows),
        noise_sd=tuple(summary.noise_sd.numpy().tolist()) if regression else (),
        explained=float(summary.explained),
        usual_novelty=float(summary.usual_novelty),
        nll=float(summary.nll) if validated else None,
        coverage=float(summary.coverage) if validated and regression else None,
        baseline_nll=float(summary.baseline_nll) if validated else None,
        baseline_coverage=float(summary.baseline_coverage) if validated and regression else None,
        warnings=(*grave_warnings(summary, method), *_other_warnings(summary)),
    )
