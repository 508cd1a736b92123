"""`Report`: a calibration's notes as the user sees them."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, fields
from typing import Any

from keras_nnip._conformal.guarantees import InForce
from keras_nnip._core.text import as_json
from keras_nnip._inference.diagnostics import Notes, wild_values

_LEARNT = (
    "The weights were learnt from `population`, so each level is an estimate, and no guarantee. "
    "Pass `weights` if you know them."
)


@dataclass(frozen=True)
class Report:
    """How a calibration went. Print it.

    Validation figures are None without validation rows, and coverage is None for a classifier.
    The baseline is the best constant variance, or a classifier's own probabilities. The fields
    `predictive_*` score `predictive()`, and the others the Normal or `probs()`. Each of `edges` is
    an output, a least or greatest value that has a point mass, and its share of the targets.
    `missing` counts each output's NaN among the training targets. `guarantee` is None, "conformal",
    "weighted" or "tracked". With weights, `effective_rows` is how many equal rows they are worth.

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
    guarantee: str | None = None
    conformal_rows: int = 0
    set_aside: tuple[tuple[str, int], ...] = ()
    crps: float | None = None
    predictive_nll: float | None = None
    predictive_coverage: float | None = None
    predictive_crps: float | None = None
    edges: tuple[tuple[int, float, float], ...] = ()
    missing: tuple[int, ...] = ()
    effective_rows: float | None = None

    def to_dict(self) -> dict[str, Any]:
        """The fields as plain values that strict JSON takes. NaN and infinity become None."""
        return as_json(asdict(self))

    def __str__(self) -> str:
        checked = f"{self.validation_rows:,}" if self.validation_rows else "no"
        calibrated = f"Calibrated on {self.rows:,} rows, with {checked} validation rows."
        lines = [calibrated if self.rows else "From the weights alone."]
        wild = wild_values(dict(self.set_aside))
        if self.set_aside and not any(warning.startswith(wild) for warning in self.warnings):
            lines += [wild]
        if any(self.missing):
            lines += ["Missing targets, by output: " + _first(10, map("{:,}".format, self.missing))]
        if self.edges:
            several = len(self.noise_sd) > 1
            edges = (
                f"{value:g}{f' in output {output}' * several} ({share:.0%} of the targets)"
                for output, value, share in self.edges
            )
            lines += ["predictive() has a point mass at " + _first(5, edges)]
        if self.noise_sd:
            lines += ["Noise sd: " + _first(5, map("{:.3g}".format, self.noise_sd))]
        lines += [f"Share of the prior explained: {self.explained:.1%}"]
        lines += [f"Novelty of ordinary rows: 95% are below {self.usual_novelty:.3g}"]
        if self.nll is not None:
            baseline = "constant variance" if self.noise_sd else "the network alone"
            lines += [f"Validation NLL: {self.nll:.3f} ({baseline}: {self.baseline_nll:.3f})"]
        if self.coverage is not None:
            constant = f"constant variance: {self.baseline_coverage:.1%}"
            lines += [f"Validation rows in the 95% interval: {self.coverage:.1%} ({constant})"]
        if self.guarantee == "conformal":
            lines += [f"Guarantee: conformal, on {self.conformal_rows:,} held-out rows."]
        elif self.guarantee == "weighted":
            rows = f"{self.conformal_rows:,} held-out rows, worth {self.effective_rows:,.0f}"
            lines += [f"Guarantee: weighted for another mix, on {rows}."]
        elif self.guarantee == "tracked":
            lines += ["The intervals are tracked, which is no guarantee."]
        if self.predictive_crps is not None:
            lines += [
                f"predictive(): CRPS {self.predictive_crps:.3g} (the Normal: {self.crps:.3g}), "
                f"NLL {self.predictive_nll:.3f}, in the 95% interval {self.predictive_coverage:.1%}"
            ]
        elif self.predictive_nll != self.nll and self.predictive_nll is not None:
            lines += [f"predictive(): NLL {self.predictive_nll:.3f}"]
        return "\n".join([*lines, *(f"Warning: {warning}" for warning in self.warnings)])


def _first(count: int, items: Iterable[str]) -> str:
    listed = list(items)
    return ", ".join(listed[:count]) + ", ..." * (len(listed) > count)


def make_report(notes: Notes, in_force: InForce) -> Report:
    known: Notes = {field.name: notes.get(field.name) for field in fields(Report)}
    known |= {
        "noise_sd": tuple(notes.get("noise_sd", ())),
        "warnings": (*notes["warnings"], *notes["hints"], *in_force.learnt * [_LEARNT]),
        "guarantee": in_force.guarantee,
        "set_aside": tuple(notes.get("set_aside", {}).items()),
        "edges": tuple(map(tuple, notes.get("edges", ()))),
        "missing": tuple(notes.get("missing", ())),
        "conformal_rows": in_force.conformal_rows,
        "effective_rows": in_force.effective_rows,
    }
    return Report(**known)
