"""Whether the error bars held on a batch: overall, in each segment, and in one sentence."""

from typing import TYPE_CHECKING, Any, NamedTuple

from scipy import special

if TYPE_CHECKING:
    from keras_nnip._layer.audit import Audit

WARNING_LEVEL = 0.01
# To count as having held, a coverage must be known to within this many tolerances below its level.
SURE_WITHIN = 2.5


def tolerance(level: float) -> float:
    """The least shortfall that matters: 2 points, or a quarter more misses than were promised."""
    return min(0.02, (1 - level) / 4)


def share_range(share: float, rows: float, risk: float = 0.05) -> tuple[float, float]:
    """Jeffreys' interval, which also takes a number of rows that is not whole."""
    hits, misses = rows * min(share, 1), rows * max(1 - share, 0)
    low, high = special.betaincinv(hits + 0.5, misses + 0.5, [risk / 2, 1 - risk / 2])
    return min(float(low), share), max(float(high), share)


class Judged(NamedTuple):
    """All the rows, or one segment."""

    label: Any
    figures: Any  # an `Audit` or a `Segment`
    range: tuple[float, float] | None  # of its coverage
    state: str | None  # "held", "short" or "unsure"; None without a coverage


def _judged(label: Any, figures: Any, rows: float, level: float, tests: int) -> Judged:
    if (coverage := figures.coverage) is None:
        return Judged(label, figures, None, None)
    low, high = share_range(coverage, rows)
    # Among many segments, one would otherwise fall short by chance.
    surely = share_range(coverage, rows, 2 * WARNING_LEVEL / tests)[1] < level
    if surely and coverage <= level - tolerance(level):
        return Judged(label, figures, (low, high), "short")
    held = low >= level - SURE_WITHIN * tolerance(level)
    return Judged(label, figures, (low, high), "held" if held else "unsure")


def judged(audit: "Audit") -> tuple[Judged, list[Judged]]:
    """Overall, and by segment."""
    parts: list[tuple[Any, Any]] = [(None, audit), *audit.segments.items()]
    tried = audit._evidence.tried if audit._evidence else [figures.rows for _, figures in parts]
    overall, *segments = (
        _judged(label, figures, rows, audit.level, len(audit.segments) if place else 1)
        for place, ((label, figures), rows) in enumerate(zip(parts, tried, strict=True))
    )
    return overall, segments


def headline(audit: "Audit", overall: Judged, segments: list[Judged]) -> tuple[str, str]:
    """Its tone, "good", "mixed" or "bad", and its words."""
    if overall.state == "short":
        return "bad", "The error bars did not hold on these rows."
    if short := sum(segment.state == "short" for segment in segments):
        return "bad", f"The error bars did not hold in {short:,} of {len(segments):,} segments."
    if overall.state == "unsure":
        return "mixed", "There are too few outcomes to tell whether the error bars hold."
    if overall.state == "held" and audit.warnings:
        return "mixed", "The error bars held, but there are findings to look into."
    if overall.state == "held":
        return "good", "The error bars held on these rows."
    if audit.warnings:
        return "mixed", "There are findings to look into. The error bars were not tested."
    return "good", "These rows look like the training rows. The error bars were not tested."
