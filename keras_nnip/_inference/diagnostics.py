"""The figures that tell a user how a calibration went, and what they mean in plain words."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from keras_nnip._core.arithmetic import Arithmetic
from keras_nnip._core.layout import Blocks
from keras_nnip._core.linalg import cast
from keras_nnip._core.recipe import RECIPE
from keras_nnip._core.rows import Rows
from keras_nnip._core.text import MOST_NAMED
from keras_nnip._gp.posterior import unexplained
from keras_nnip._gp.problem import Problem, Setup
from keras_nnip._predictive.answers import Answers
from keras_nnip._tasks import task_of
from keras_nnip._tasks.protocol import Answered

Notes = dict[str, Any]  # saved as JSON

# A centre that is off by a tenth of the scale is as bad as an sd that is off by a thousandth.
_CENTRE_SHARE = 0.01
_SYMPTOMS = ("misfit", "one_sided", "log_rate", "slope", "clusters")


def wild_values(places: Mapping[str, int]) -> str:
    most = sorted(places.items(), key=lambda item: -item[1])
    where = ", ".join(f"{count:,} in {place}" for place, count in most[:MOST_NAMED])
    more = ", and elsewhere" * (len(most) > MOST_NAMED)
    return f"Set aside {sum(places.values()):,} wild values, with their rows: {where}{more}."


def set_aside(places: Mapping[str, int]) -> str:
    return (
        f"{wild_values(places)} They lie far beyond all others. Wild targets that are over 0.5% of "
        "the rows, and no one repeated code, count in the tails and the mean of predictive(); the "
        "error bars allow for no others. If they are slips or stand for missing "
        "values, correct them; if they are real, transform that column, as with a logarithm."
    )


def _mismatch(figures: Notes) -> list[str]:
    signs = []
    if figures.get("misfit", 0) > RECIPE.advice.worse_than_a_constant:
        signs += ["the network predicts them far worse than their mean would"]
    if share := figures.get("one_sided"):
        signs += [
            f"{abs(share):.0%} of them lie {'above' if share > 0 else 'below'} its predictions"
        ]
    if figures.get("log_rate"):
        signs += ["they match the exponential of its predictions"]
    if slope := figures.get("slope"):
        signs += [f"they vary {slope:.2g} times as much as its predictions"]
    if not signs:
        return []
    return [
        f"These targets do not seem to be what the network predicts: {', and '.join(signs)}. Check "
        "that they are in the units that it was trained on. The likely causes are a transform, "
        "such as a logarithm or a standardisation; a network that outputs a log rate; a quantile "
        "loss; or too little training."
    ]


def _unresolved(size: float, step: float, dtype: str) -> str:
    return (
        f"The targets are near {size:.3g}, where {dtype} moves in steps of {step:.3g}, and the "
        "network's errors are hardly larger. So the error bars show mostly rounding, and intervals "
        "are widened to cover it. Subtract a constant from the targets, such as the first time "
        "stamp; attach to a network that predicts the rest; and add the constant back in float64."
    )


def with_advice(setup: Setup, figures: Notes) -> Notes:
    """Adds `warnings`, which calibration raises since nobody may read the report, and `hints`."""
    if figures.get("unresolved"):
        # Rounded targets look like clusters, or like those of another network.
        figures = {name: value for name, value in figures.items() if name not in _SYMPTOMS}
    return figures | {
        "warnings": _warnings(setup, figures),
        "hints": [] if figures.get("unresolved") else _hints(figures),
    }


def _warnings(setup: Setup, figures: Notes) -> list[str]:
    found, full = [], setup.layout.full
    if unresolved := figures.get("unresolved"):
        found += [_unresolved(**unresolved)]
    if not full and figures["explained"] < RECIPE.advice.useful_share:
        found += [
            f"The units explain only {figures['explained']:.1%} of the prior variance, so method="
            f'"{setup.method}" is no better than a constant variance here. Use method="full".'
        ]
    if not figures["rows"]:
        found += [
            "With no data, the error bars show only where the units leave gaps: their size is a "
            "guess, and they have no fitted noise. Call keras_nnip.calibrate(model, x, y)."
        ]
    if figures.get("all_copies"):
        found += [
            "Most of the validation rows are training rows, which would make the error bars too "
            "narrow, so none was used. Pass rows that the network was not trained on."
        ]
    elif leaked := figures.get("leaked_rows"):
        found += [
            f"{leaked:,} of the validation rows are training rows or near-copies of them, which is "
            "more than chance would give, so they were left out. Split the rows before you "
            "oversample or augment them."
        ]
    # Real tables have a few extreme inputs, which need only their line in the report.
    if (places := figures.get("set_aside")) and (
        figures["flagrant"] or any("target" in p.split()[:2] for p in places)
    ):
        found += [set_aside(places)]
    if figures.get("random_output"):
        found += [
            "The network's output is random at prediction time, so its error bars change from call "
            "to call too. Turn off the dropout or noise that stays on, and calibrate again."
        ]
    if clusters := figures.get("clusters"):
        found += [
            f"The rows come in about {clusters['count']:,} clusters, as when each country or "
            "patient has many. With a whole cluster left out, errors were "
            f"{clusters['growth']:.1f} times as large as with one row left out. So the error bars "
            "widen between the clusters, which is only an estimate. If the model will meet new "
            "clusters, take validation_data, and any rows for conformalize, from clusters that it "
            "was not trained on."
        ]
    found += _mismatch(figures)
    validation_rows, rows = figures["validation_rows"], figures["distinct_rows"]
    # The other methods count the last two layers too, whose fit the leverage partly corrects.
    safe = rows / (RECIPE.rows.per_parameter if full else 1)
    unchecked = figures.get("unchecked_parameters", 0)
    checked = figures.get("fewest_validation_targets", int(validation_rows))
    if unchecked > safe > 0 and checked < RECIPE.rows.fair:
        found += [
            f"The error bars may be too narrow: {int(unchecked):,} weights "
            f"that the head cannot see past could have memorised much of the {rows:,} training "
            f"rows. Pass at least {RECIPE.rows.fair} other rows as validation_data (or "
            "use validation_split in fit)."
        ]
    held = min(figures.get(name, 1.0) for name in ("coverage", "predictive_coverage"))
    if (
        validation_rows
        and held + 2 * math.sqrt(0.05 / validation_rows) < RECIPE.advice.least_coverage
    ):
        found += [
            f"The 95% intervals hold only {held:.0%} of the validation rows: "
            "they are too narrow. Pass more validation rows, or look for outliers."
        ]
    return found


def _hints(figures: Notes) -> list[str]:
    found, validation_rows = [], figures["validation_rows"]
    if 0 < figures["distinct_rows"] < RECIPE.rows.enough / 2:
        found += [f"{figures['distinct_rows']} different rows are too few to calibrate well on."]
    if copies := figures.get("near_copies"):
        found += [
            f"{copies:,} training rows are near-copies of others, as after augmentation. Each "
            "group of them counted as one heavier row."
        ]
    if validation_rows and (
        figures["nll"]
        > figures["baseline_nll"] + RECIPE.advice.nll_margin + 1 / math.sqrt(validation_rows)
    ):
        found += [
            "On the validation rows the error bars score worse than the baseline. Look for "
            "outliers, or for a difference between those rows and the training rows."
        ]
    return found


def _float32_error(setup: Setup, blocks: Blocks, rows: Rows, exact: Answered | Answers) -> float:
    """The largest relative error that float32 makes in the sd of these rows.

    `k - Q` cancels by little on noisy data, and by much where the GP is very sure. The centre
    of `predictive()` may be far surer still, so its rounding counts too.
    """
    parameters = exact.parameters
    rounded, rows = cast(
        ({name: blocks[name] for name in ("process", "predictive")}, rows), tf.float32
    )
    with Arithmetic.float32_here().in_use():
        rough = task_of(setup.likelihood).answers(setup, rounded, rows)
        found, function = rough.parameters, tf.cast(rough.normal.function, tf.float64)
    ratio = tf.math.divide_no_nan(function, exact.normal.function)
    errors = [np.max(np.abs(np.sqrt(ratio) - 1))]
    if "loc" in found:
        moved = np.abs(found["loc"].numpy() - parameters["loc"].numpy().astype("f"))
        # Targets that float32 cannot resolve would gain nothing from float64 on the way.
        step = np.spacing(np.abs(found["loc"]))
        errors += [
            _CENTRE_SHARE * np.quantile((moved - step) / (parameters["scale"] + 1e-300), 0.99)
        ]
    return float(np.nan_to_num(np.max(errors), nan=1, posinf=1))


def summarise(problem: Problem, blocks: Blocks, extra: Notes | None = None) -> Notes:
    setup, process = problem.setup, blocks["process"]
    rows = problem.training_rows.last(RECIPE.rows.judged)
    at, _ = process.locate(setup.family, process.features.embed(rows.inputs), rows.units)
    answers = task_of(setup.likelihood).answers(setup, blocks, rows)
    findings = task_of(setup.likelihood).diagnose(problem, blocks, rows, answers.normal)
    figures = {
        "rows": problem.training.seen,
        "distinct_rows": problem.training.distinct,
        "validation_rows": 0 if problem.validation is None else problem.validation.seen,
        "explained": float(1 - tf.reduce_mean(unexplained(at) / at.prior)),
        "usual_novelty": blocks["reference"].usual_novelty,
        "float32_error": _float32_error(setup, blocks, rows, answers),
    }
    notes = with_advice(setup, {**figures, **findings.figures, **problem.notes, **(extra or {})})
    notes["warnings"] += findings.warnings
    notes["hints"] += findings.hints
    return notes
