"""Whether the error bars held on a batch: overall, in each segment, and in one sentence."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from scipy import special

from keras_nnip._page.evidence import Trial

if TYPE_CHECKING:
    from keras_nnip._layer.audit import Audit

WARNING_LEVEL = 0.01
# To count as having held, a coverage must be known to within this many tolerances below its level.
SURE_WITHIN = 2.5
_ALL_BUT = 0.95  # From this share on, endless intervals or full sets are all that was tested.


def tolerance(level: float) -> float:
    """The least shortfall that matters: 2 points, or a quarter more misses than were promised."""
    return min(0.02, (1 - level) / 4)


def share_range(share: float, rows: float, risk: float = 0.05) -> tuple[float, float]:
    """Jeffreys' interval, which also takes a number of rows that is not whole."""
    hits, misses = rows * min(share, 1), rows * max(1 - share, 0)
    low, high = special.betaincinv(hits + 0.5, misses + 0.5, [risk / 2, 1 - risk / 2])
    return min(float(low), share), max(float(high), share)


class Judged(NamedTuple):
    """All the rows, one segment, or one output."""

    label: Any
    figures: Any  # an `Audit` or a `Segment`
    trial: Trial
    range: tuple[float, float] | None  # of its coverage
    state: str | None  # "held", "short", "unsure" or "open"; None without a coverage


class Verdicts(NamedTuple):
    overall: Judged
    segments: list[Judged]
    outputs: list[Judged]


def _judged(label: Any, figures: Any, trial: Trial, level: float, tests: int) -> Judged:
    if (coverage := figures.coverage) is None:
        return Judged(label, figures, trial, None, None)
    ends = share_range(coverage, trial.rows)
    # Among many segments, one would otherwise fall short by chance.
    surely = share_range(coverage, trial.rows, 2 * WARNING_LEVEL / tests)[1] < level
    if surely and coverage <= level - tolerance(level):
        state = "short"
    elif trial.open >= _ALL_BUT:
        state = "open"
    else:
        state = "held" if ends[0] >= level - SURE_WITHIN * tolerance(level) else "unsure"
    return Judged(label, figures, trial, ends, state)


def judged(audit: "Audit") -> Verdicts:
    evidence, level, segments = audit._evidence, audit.level, audit.segments
    bare = [Trial(audit.rows), *(Trial(each.rows) for each in segments.values())]
    whole, *trials = evidence.trials if evidence else bare
    outputs = evidence.output_coverages if evidence else ()
    pairs = zip(segments.items(), trials, strict=True)
    return Verdicts(
        _judged(None, audit, whole, level, 1),
        [_judged(*segment, trial, level, len(segments)) for segment, trial in pairs],
        [
            _judged(
                f"Output {i}", replace(audit, coverage=c), Trial(whole.rows), level, len(outputs)
            )
            for i, c in enumerate(outputs)
        ],
    )


def _among(verdicts: Verdicts, *states: str) -> str:
    """Such as "2 of 9 segments"; empty if none is in such a state."""
    counts = [(sum(each.state in states for each in part), len(part)) for part in verdicts[1:]]
    named = zip(counts, ("segments", "outputs"), strict=True)
    return " and ".join(f"{some:,} of {count:,} {name}" for (some, count), name in named if some)


def headline(audit: "Audit", verdicts: Verdicts) -> tuple[str, str]:
    """Its tone, "good", "mixed" or "bad", and its words."""
    state = verdicts.overall.state
    if state is None and audit.warnings:
        return "mixed", "There are findings to look into. The error bars were not tested."
    if state is None:
        return "good", "The inputs show no change that matters. The error bars were not tested."
    if state == "short":
        return "bad", "The error bars did not hold on these rows."
    if short := _among(verdicts, "short"):
        return "bad", f"The error bars did not hold in {short}."
    if audit._evidence and audit._evidence.seen_before:
        return "mixed", "The model has seen these rows before, so they are no test of it."
    if state == "open":
        return "mixed", "The error bars held only because they rule nothing out."
    if state == "unsure":
        return "mixed", "There are too few outcomes to tell whether the error bars hold."
    held = "held overall, but there are findings to look into" if audit.warnings else "held overall"
    if untold := _among(verdicts, "unsure", "open"):
        return "mixed", f"The error bars {held}. For {untold}, these rows cannot tell."
    if audit.warnings:
        return "mixed", f"The error bars {held}."
    return "good", "The error bars held on these rows."
