"""Fills in the page's template, which escapes all that it is given."""

from typing import TYPE_CHECKING

from keras_nnip._page import verdict
from keras_nnip._page.text import label_text, percent

if TYPE_CHECKING:
    from keras_nnip._layer.audit import Audit

_SEGMENTS_SHOWN, _OUTPUTS_SHOWN = 40, 8


def _worst(parts: list[verdict.Judged], count: int) -> list[verdict.Judged]:
    """Those to show, in their own order."""

    def concern(place: int) -> tuple[float, ...]:
        _, figures, _, ends, state = parts[place]
        return state != "short", state != "open", ends[1] if ends else 1, -figures.flagged

    return [parts[i] for i in sorted(sorted(range(len(parts)), key=concern)[:count])]


def render(audit: "Audit") -> str:
    try:
        import jinja2
    except ImportError as error:
        raise ImportError(
            'Audit.to_html needs Jinja2. In the checkout, run: pip install ".[plots]"'
        ) from error
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("keras_nnip", "_page"),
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
    overall, segments, outputs = verdicts = verdict.judged(audit)
    tone, headline = verdict.headline(audit, verdicts)
    rows = [overall, *_worst(outputs, _OUTPUTS_SHOWN), *_worst(segments, _SEGMENTS_SHOWN)]
    kinds = ("outputs", outputs, _OUTPUTS_SHOWN), ("segments", segments, _SEGMENTS_SHOWN)
    # The axis of the coverages starts at a round number below all that it shows.
    least = min([2 * audit.level - 1, *(row.range[0] for row in rows if row.range)])
    page = templates.get_template("audit.html").render(
        audit=audit,
        evidence=audit._evidence,
        tone=tone,
        headline=headline,
        rows=rows,
        cut=[(name, len(parts), shown) for name, parts, shown in kinds if len(parts) > shown],
        start=max(int(20 * least - 1e-9), 0) / 20,
        tolerance=verdict.tolerance(audit.level),
        margin=verdict.SURE_WITHIN * verdict.tolerance(audit.level),
        share_range=verdict.share_range,
    )
    # It then reads the same in whichever encoding it is written.
    return page.encode("ascii", "xmlcharrefreplace").decode()
