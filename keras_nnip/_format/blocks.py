"""Every block of a head's state, with the name and the shape of each of its arrays.

A block that is absent is all zeros, which each block takes to mean "as if I were not there".
"""

from functools import lru_cache
from typing import Any

from keras_nnip._classes.logits import ClassMeans, Doubt, Logits
from keras_nnip._conformal import adaptive
from keras_nnip._conformal.estimates import LEVELS as ESTIMATED_LEVELS
from keras_nnip._conformal.estimates import Estimates
from keras_nnip._conformal.fit import held_out
from keras_nnip._conformal.guarantees import (
    ALARM_SCORES,
    MOST_GROUPS,
    MOST_SELECTED_CLASSES,
    Alarms,
    Conformal,
)
from keras_nnip._conformal.learn_then_test import TESTS
from keras_nnip._conformal.nonconformity import SIDES
from keras_nnip._conformal.thresholds import Thresholds
from keras_nnip._core.layout import MAX_AXES, Blocks, Entry, Layout
from keras_nnip._core.sample import SAMPLE_SIZE
from keras_nnip._format.stamp import PROBE_ROWS, PROBE_SIZE, Stamp
from keras_nnip._gp.categories import GROUPS, Categories, OneHot, one_hot_columns
from keras_nnip._gp.extrapolation import STEPS, Extrapolation, Widening, landmark_count
from keras_nnip._gp.inducing import Inducing
from keras_nnip._gp.known_inputs import CELLS, PLACES, KnownInputs
from keras_nnip._gp.metric import Metric
from keras_nnip._gp.noise import KEPT, LEVELS, NoiseShape, OtherColumns
from keras_nnip._gp.posterior import Hyperparameters, Posterior
from keras_nnip._gp.process import Features, GaussianProcess, Scaling
from keras_nnip._gp.sparse import Sums
from keras_nnip._likelihoods.protocol import Likelihood
from keras_nnip._novelty import fit as novelty
from keras_nnip._novelty import score
from keras_nnip._novelty.clusters import Centres
from keras_nnip._novelty.reference import NOVELTIES, Keys, Reference
from keras_nnip._offsets.counts import Counts
from keras_nnip._offsets.exposure import Exposure
from keras_nnip._predictive.correlation import RANK, Correlation
from keras_nnip._predictive.edges import Edges
from keras_nnip._predictive.location_scale import LocationScale
from keras_nnip._predictive.scale_model import COVARIATES, KNOTS, ScaleModel
from keras_nnip._predictive.smoother import Ramps, Smoother, point_count, ramp_count
from keras_nnip._predictive.split import Split
from keras_nnip._predictive.tails import Tails
from keras_nnip._sketch.columns import QUANTILES, Columns, Sketch, quantile_count
from keras_nnip._sketch.pca import AXES, LEADING_AXES, PCA

# The first three are in every calibration.
BLOCKS = (
    *("stamp", "probe", "process", "statistics", "predictive", "gram", "exposure", "counts"),
    *("novelty", "reference", "correlation", "columns", "estimates"),
    *("conformal", "alarms", "tracking", "tracked_groups"),
)
_GROUP_NUMBERS = 2**15  # for the tracked groups' factors
# With more classes, the sample has too few rows of each for the smoother.
_MOST_CLASSES = 512
# With more, a GP classifier on the sample adds nothing to the regression on all the rows.
_MOST_LATENT_CLASSES = 16


def _part(kind: Any, prefix: str = "", /, **fields: Any) -> Any:
    """A `kind` whose fields are named as they are in a file, after the `prefix`.

    A list is an array's shape, and a field that is left out is one number. All else stays.
    """
    shapes = {name: fields.get(name, []) for name in kind._fields}
    made = (Entry(prefix + n, *v) if isinstance(v, list) else v for n, v in shapes.items())
    return kind._make(made)


def _features(layout: Layout, regression: bool) -> Features:
    d, e, k = layout.inputs - layout.ids, layout.coordinates, layout.variances
    b, (m, h), c = layout.basis, layout.features, layout.ids
    axes, points = [d, min(d, MAX_AXES)], [b, e + (layout.degrees > 0)]
    metric = _part(Metric, "metric.", centre=[d], scale=[d], axes=axes, stretch=[e])
    inducing = _part(Inducing, "inducing.", points=points, whitening=[b, m], terms=[layout.degrees])
    ids = _part(Categories, "categories.", offsets=[c], shares=[c, k], unseen=[layout.vocabulary])
    w = one_hot_columns(layout)
    groups = {"members": [w, GROUPS + 1], "complete": [GROUPS], "shares": [GROUPS, k]}
    one_hot = _part(OneHot, "one_hot.", unset=[w], steps=[w], **groups)
    return _part(
        Features,
        metric=metric if layout.full else None,
        inducing=inducing,
        unit_centre=[h - 1],
        unit_scale=[h],
        target_centre=[k],
        target_scale=[k],
        categories=ids if c else None,
        one_hot=one_hot if regression and w else None,
    )


def _widening(outputs: int) -> Widening:
    return _part(Widening, "widening.", knots=[STEPS + 1], rises=[STEPS, outputs])


def _process(layout: Layout, regression: bool) -> GaussianProcess:
    d, b, k, (m, h) = layout.inputs, layout.basis, layout.variances, layout.features
    posterior = _part(
        Posterior,
        "posterior.",
        rotation=[b, m],
        unit_factor=[h, h],
        unit_overlap=[m, h],
        remaining=[m, k + 1],
        point_mean=[m, k],
        unit_mean=[h, k],
    )
    weights = {"basis_weights": [b, k], "unit_weights": [h, k]}
    extrapolation = _part(
        Extrapolation,
        "caution.",
        landmarks=[landmark_count(layout), layout.coordinates],
        usual_offset=[k],
        discount=[k],
        widening=_widening(k),
    )
    table = {"directions": [d, 2], "checks": [CELLS, PLACES]}
    known = _part(KnownInputs, "known.", centre=[d], **table, log_factor=[k])
    curves = {"knots": [k, KEPT, len(LEVELS)], "rises": [k, KEPT, len(LEVELS) - 1], "level": [k]}
    others = _part(OtherColumns, "others.", columns=[k, KEPT], relative=[k, KEPT], **curves)
    return GaussianProcess(
        _features(layout, regression),
        _part(Hyperparameters, signal=[k], ridge=[k]),
        posterior,
        _part(NoiseShape, "noise_shape.", **weights, bias=[k], least=[k], most=[k]),
        _part(Scaling, "scaling.", noise=[k], within_cap=[k], beyond_cap=[k], cap=[k]),
        extrapolation if regression and layout.full else None,
        known if regression and layout.full else None,
        others if regression and layout.others else None,
    )


def _smoother(layout: Layout, r: int) -> Smoother:
    m, e = point_count(layout), layout.coordinates
    ramps = _part(Ramps, "ramps.", slopes=[e, r], offsets=[r]) if r else None
    sizes = {"transform": [e, e], "points": [m, e], "vacant": [m]}
    return _part(Smoother, "smoother.", **sizes, inverse_norm=Entry("smoother.unit"), ramps=ramps)


def _scale_model(prefix: str, k: int) -> ScaleModel:
    shapes = 3 * [[k, KNOTS]] + 3 * [[k, COVARIATES]] + 4 * [[k]]
    return _part(ScaleModel, prefix, **dict(zip(ScaleModel._fields, shapes, strict=True)))


def _regression(layout: Layout, counts: bool) -> dict[str, Any]:
    k, f = layout.outputs, ramp_count(layout) + point_count(layout)
    sides = {"scores": [2, k], "sizes": [2, k]}
    location_scale = _part(
        LocationScale,
        smoother=_smoother(layout, ramp_count(layout)),
        target_mean=Entry("origin", k),
        target_sd=Entry("unit", k),
        usual_error=[k],
        network_weight=Entry("lean", k),
        intercept=[k],
        weights=[f, 4 * k + 1],
        scale_model=_scale_model("spread.", k),
        far=[3],
        ridge=[k],
        edges=_part(Edges, "edges.", values=[2, k], shares=[2, k], beyond=[2, k]),
        widening=_widening(k),
        repeated=_scale_model("repeated.", k),
        new_ids=_scale_model("new_ids.", k),
        later=_scale_model("later.", k),
        tails=_part(Tails, "tails.", totals=[2, 2, k], rows=[k], **sides, widening=[k]),
        split=_part(Split, "split.", **{name: [k] for name in Split._fields}),
        evidence=[2, k],
    )
    g, levels = max(_GROUP_NUMBERS // (k + 3), 1), len(adaptive.MARGIN_LEVELS)
    calls = adaptive.LONGEST_CALLS
    margins = _part(
        adaptive.Margins, "margins.", scores=[levels], extra=[k + 1, len(SIDES), levels]
    )
    groups = {"keys": [g], "rows": [g], "lengths": [g, calls], "log_factors": [g, k + 1]}
    found = {
        "correlation": _part(Correlation, loadings=[k, min(k, RANK)]),
        "tracking": _part(adaptive.Tracking, lengths=[calls], log_factors=[k + 1], margins=margins),
        "tracked_groups": _part(adaptive.TrackedGroups, **groups, margins=margins),
    }
    if layout.full:
        found |= {"predictive": location_scale, "gram": Entry("smoother", f, f)}
    if layout.offsets:
        found["exposure"] = _part(Exposure, power=[k], log_unit=[k], floor=[k])
    if layout.offsets and counts:
        found["counts"] = _part(Counts, "counts.", **{name: [k] for name in Counts._fields})
    return found


def _classification(layout: Layout) -> dict[str, Any]:
    k, m, smoother = layout.outputs, point_count(layout), _smoother(layout, 0)
    latent = [m, k] if k <= _MOST_LATENT_CLASSES else None
    means = _part(ClassMeans, "votes.", smoother=smoother, weights=[m, k], rates=[k], latent=latent)
    means = means if layout.full and k <= _MOST_CLASSES else None
    doubt = _part(Doubt, "doubt.", level=[k], growth=[k], middle=[k])
    thresholds = _thresholds("thresholds.", len(ESTIMATED_LEVELS))
    return {
        "predictive": _part(Logits, means=means, factors=[3], bias=[k], doubt=doubt),
        "estimates": _part(Estimates, thresholds=thresholds, rates=[max(k, 2)]),
    }


def _novelty(layout: Layout, likelihood: Likelihood) -> score.NoveltyScore:
    widths = {"inputs": layout.inputs - layout.ids, "units": layout.units}
    count, added = novelty.centre_counts(layout)

    def centres(prefix: str, c: int) -> Centres:
        directions = {name: [score.direction_width(d), c] for name, d in widths.items()}
        return _part(Centres, prefix, **directions, size=[1, c], counts=[c])

    return _part(
        score.NoveltyScore,
        normalisers=tuple(
            _part(score.Normaliser, f"{n}.", origin=[d], scale=[d]) for n, d in widths.items()
        ),
        centres=centres("centres.", count),
        class_weights=[count, novelty.class_columns(layout, likelihood)],
        added=centres("added.", added),
        standardiser=_part(
            score.Standardiser,
            "yardstick.",
            weights=[score.SIGNALS, score.SUMS],
            offsets=[score.SUMS],
        ),
        left_out=None,
    )


def _columns(layout: Layout) -> Columns:
    def sketch(prefix: str, d: int, q: int) -> Sketch:
        shares = [d, 2 * q]
        return _part(Sketch, prefix, quantiles=[d, q], slack=[d, 1], least=shares, most=shares)

    d, r = layout.inputs, min(layout.inputs, AXES)
    return _part(
        Columns,
        each=sketch("each.", d, quantile_count(layout)),
        pca=_part(PCA, "summaries.", centre=[d], scale=[d], axes=[d, r], variances=[r + 1]),
        whole=sketch("whole.", min(d, LEADING_AXES) + 2, QUANTILES),
        from_validation=Entry("held_out"),
        new=[layout.ids],
        shares=[layout.vocabulary],
    )


def _thresholds(prefix: str, size: int) -> Thresholds:
    return _part(Thresholds, prefix, keys=[size], scores=[size])


@lru_cache(maxsize=256)
def entries_of(layout: Layout, likelihood: Likelihood) -> Blocks:
    """Each of the `BLOCKS`, or None for one that such a head cannot have."""
    f, k, classes = sum(layout.features), layout.variances, likelihood.takes_logits
    v, slots = layout.vocabulary, held_out(likelihood, layout.outputs).slot_count(layout.outputs)
    selects = classes and layout.outputs <= MOST_SELECTED_CLASSES
    keys = {
        name: _part(Keys, f"{name}.", least=Entry(f"{name}.keys", SAMPLE_SIZE))
        for name in ("training", "validation", "inputs")
    }
    found = {
        "stamp": _part(Stamp, probe=[PROBE_SIZE], lookups=[2], settings=[3]),
        "probe": Entry("inputs", PROBE_ROWS, layout.inputs),
        "process": _process(layout, not classes),
        "statistics": _part(Sums, gram=[f, f], cross=[f, k], squares=[k], categories=[v]),
        "novelty": _novelty(layout, likelihood) if novelty.applies(layout, likelihood) else None,
        "reference": _part(Reference, novelties=[NOVELTIES], **keys),
        "columns": _columns(layout),
        "conformal": _part(
            Conformal,
            groups=[MOST_GROUPS],
            thresholds=_thresholds("thresholds.", Conformal.room(slots)),
            acceptance=_thresholds("acceptance.", TESTS) if classes else None,
            selection=_thresholds("selection.", TESTS * (slots - 1)) if selects else None,
        ),
        "alarms": _part(Alarms, novelties=_thresholds("novelties.", ALARM_SCORES)),
    }
    own = _classification(layout) if classes else _regression(layout, likelihood.counts)
    return dict.fromkeys(BLOCKS) | found | own
