"""Whether the error bars held on a batch: overall, in each of its parts, and in one sentence."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from scipy import special

from keras_nnip._core.text import label_text
from keras_nnip._monitoring.evidence import Findings, Promise, Segment, Trial

WARNING_LEVEL = 0.01
# To count as having held, a coverage must be known to within this many tolerances below its level.
SURE_WITHIN = 2.5
_NAMED = 3
_ALL_BUT = 0.95  # If this share of the intervals or sets rule nothing out, holding means nothing.


def tolerance(level: float) -> float:
    """The least shortfall that matters: 2 points, or a quarter more misses than were promised."""
    return min(0.02, (1 - level) / 4)


def share_range(share: float, rows: float, risk: float = 0.05) -> tuple[float, float]:
    """Jeffreys' interval, which also takes a number of rows that is not whole."""
    hits, misses = rows * min(share, 1), rows * max(1 - share, 0)
    low, high = special.betaincinv(hits + 0.5, misses + 0.5, [risk / 2, 1 - risk / 2])
    return min(float(low), share), max(float(high), share)


class Judged(NamedTuple):
    """The verdict on all the rows, or on one segment, output, class or decision."""

    promise: Promise
    range: tuple[float, float] | None  # the confidence interval of `promise.kept`
    state: str | None  # "held", "short", "unsure" or "open"; None if it was not tested
    trial: Trial
    figures: Findings | Segment | None = None


def _judged(promise: Promise, tests: int, trial: Trial) -> Judged:
    _, level, kept, rows, _ = promise
    if kept is None:
        return Judged(promise, None, None, trial)
    ends = share_range(kept, rows)
    # The risk is shared among the tests, or one of many segments would fall short by chance.
    surely = share_range(kept, rows, 2 * WARNING_LEVEL / tests)[1] < level
    if surely and kept <= level - tolerance(level):
        state = "short"
    elif trial.open >= _ALL_BUT:
        state = "open"
    else:
        state = "held" if ends[0] >= level - SURE_WITHIN * tolerance(level) else "unsure"
    return Judged(promise, ends, state, trial)


def judge_each(promises: Sequence[Promise]) -> list[Judged]:
    return [_judged(promise, len(promises), Trial(promise.rows)) for promise in promises]


def judged(audit: Findings) -> tuple[Judged, dict[str, list[Judged]]]:
    """The verdict on all the rows, and those on each kind of part."""
    evidence, level, segments = audit._evidence, audit.level, audit.segments
    bare = [Trial(audit.rows), *(Trial(each.rows) for each in segments.values())]
    whole, *trials = evidence.trials if evidence else bare

    def of_rows(label: Hashable, figures: Findings | Segment, trial: Trial, tests: int) -> Judged:
        name = "(no label)" if label is None else label_text(label)
        promise = Promise(name, level, figures.coverage, trial.rows, figures.rows / audit.rows)
        return _judged(promise, tests, trial)._replace(figures=figures)

    coverages = evidence.output_coverages if evidence else ()
    sizes = (evidence and evidence.output_rows) or len(coverages) * (whole.rows,)
    outputs = enumerate(zip(coverages, sizes, strict=True))
    parts = {
        "outputs": judge_each([Promise(f"Output {i}", level, *each, 1) for i, each in outputs]),
        "classes": judge_each(evidence.classes if evidence else ()),
        "segments": [
            of_rows(label, figures, trial, len(trials))
            for (label, figures), trial in zip(segments.items(), trials, strict=True)
        ],
        "decisions": judge_each(evidence.decisions if evidence else ()),
    }
    return of_rows("All rows", audit, whole, 1), parts


def _among(parts: dict[str, list[Judged]], *states: str) -> str:
    """Names the parts in these states, as in "2 of 9 segments (North, East)". It may be empty."""
    found = []
    for kind, part in parts.items():
        if some := [each.promise for each in part if each.state in states]:
            worst = sorted(some, key=lambda promise: (promise.kept or 0) - promise.level)
            names = ", ".join(each.name for each in worst[:_NAMED]) + ", ..." * (len(some) > _NAMED)
            found.append(f"{len(some):,} of {len(part):,} {kind} ({names})")
    return " and ".join(found)


def headline(audit: Findings, overall: Judged, parts: dict[str, list[Judged]]) -> tuple[str, str]:
    """The headline's tone, which is "good", "mixed" or "bad", and its words."""
    state, short = overall.state, _among(parts, "short")
    if state is None and audit.warnings:
        return "mixed", "There are findings to look into. The error bars were not tested."
    if state is None:
        return "good", "The inputs show no change that matters. The error bars were not tested."
    if state == "short":
        most = f" They fell short in {short}." * bool(short)
        return "bad", f"The error bars did not hold on these rows.{most}"
    if short:
        return "bad", f"The error bars did not hold in {short}."
    if audit._evidence and audit._evidence.seen_before:
        return "mixed", "The model has seen these rows before, so they are no test of it."
    if state == "open":
        return "mixed", "The error bars held only because they rule nothing out."
    if state == "unsure":
        return "mixed", "There are too few outcomes to tell whether the error bars hold."
    held = "held overall, but there are findings to look into" if audit.warnings else "held overall"
    if untold := _among(parts, "unsure", "open"):
        return "mixed", f"The error bars {held}. For {untold}, these rows cannot tell."
    if audit.warnings:
        return "mixed", f"The error bars {held}."
    return "good", "The error bars held on these rows."
