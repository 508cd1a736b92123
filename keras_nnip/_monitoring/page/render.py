"""Fills in the page's template, which escapes all that it is given."""

from keras_nnip._core.text import label_text, percent
from keras_nnip._monitoring.evidence import Findings
from keras_nnip._monitoring.page import verdict

_SHOWN = {"outputs": 8, "classes": 12, "segments": 40, "decisions": 24}
_CONFUSIONS_SHOWN = 10


def _worst(parts: list[verdict.Judged], count: int) -> list[verdict.Judged]:
    """The `count` parts that did worst, in their original order."""

    def concern(place: int) -> tuple[float, ...]:
        _, ends, state, _, figures = parts[place]
        flagged = figures.flagged if figures else 0
        return state != "short", state != "open", ends[1] if ends else 1, -flagged

    return [parts[i] for i in sorted(sorted(range(len(parts)), key=concern)[:count])]


def _confusion(audit: Findings) -> dict[str, object]:
    """The whole matrix of a few classes, or the commonest mistakes among many."""
    found = audit._evidence.confusion if audit._evidence else ()
    counts = {(true, guess): rows for true, guess, rows in found}
    classes = sorted({label for pair in counts for label in pair})
    mistakes = sorted((each for each in found if each[0] != each[1]), key=lambda each: -each[2])
    if len(classes) > _SHOWN["classes"]:
        return {"classes": [], "counts": {}, "mistakes": mistakes[:_CONFUSIONS_SHOWN]}
    return {"classes": classes, "counts": counts, "mistakes": []}


def render(audit: Findings) -> str:
    try:
        import jinja2
    except ImportError as error:
        raise ImportError(
            'Audit.to_html needs Jinja2. In the checkout, run: pip install ".[plots]"'
        ) from error
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("keras_nnip", "_monitoring/page"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {
        "label": label_text,
        "percent": percent,
        "count": "{:,.0f}".format,
        "exact": "{:.1%}".format,
    }
    overall, parts = verdict.judged(audit)
    tone, headline = verdict.headline(audit, overall, parts)
    shown = {kind: _worst(part, _SHOWN[kind]) for kind, part in parts.items()}
    cut = {kind: (most, len(parts[kind])) for kind, most in _SHOWN.items() if parts[kind][most:]}
    rows = [overall, *shown["outputs"], *shown["classes"], *shown["segments"]]
    # The axis of the coverages starts at a round number below all that it shows.
    least = min([2 * audit.level - 1, *(row.range[0] for row in rows if row.range)])
    page = templates.get_template("audit.html").render(
        audit=audit,
        evidence=audit._evidence,
        tone=tone,
        headline=headline,
        rows=rows,
        decisions=shown["decisions"],
        confusion=_confusion(audit),
        cut=cut,
        start=max(int(20 * least - 1e-9), 0) / 20,
        tolerance=verdict.tolerance(audit.level),
        margin=verdict.SURE_WITHIN * verdict.tolerance(audit.level),
        share_range=verdict.share_range,
    )
    # As ASCII, the page reads the same in whichever encoding the user writes it.
    return page.encode("ascii", "xmlcharrefreplace").decode()
