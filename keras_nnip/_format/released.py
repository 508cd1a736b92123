"""The arrays that a file of each format may hold. A released format's list never changes."""

FORMAT_VERSION = 4

_SCALE = "knots shifts log_scales slopes least most offset tail skew"
_KEYS, _SKETCH = "keys count natural_rate reach", "quantiles slack least most rows"
# The arrays that each format added, as the start of their names and the ends that follow it.
# Format 1's arrays are listed under the names that format 2 gave them.
_ADDED = {
    1: {
        "stamp": "likelihood checksum float32_error rows",
        "process": "unit_centre unit_scale target_centre target_scale weight_scale signal ridge",
        "process.metric": "centre scale axes stretch",
        "process.inducing": "points whitening length terms",
        "process.categories": "offsets shares unseen",
        "process.posterior": "rotation unit_factor unit_overlap remaining point_mean unit_mean",
        "process.noise_shape": "basis_weights unit_weights bias least most",
        "process.scaling": "noise within_cap beyond_cap cap unknown trust disagreement temperature",
        "statistics": "gram cross squares rows categories",
    },
    2: {
        "stamp": "ordered probe lookups version",
        "process.caution": "landmarks radius slope usual_offset discount",
        "predictive": "origin unit usual_error lean weights far ridge gram scores factors bias",
        "predictive.smoother": "transform points vacant radius unit",
        "predictive.spread": _SCALE,
        "predictive.votes": "weights rates",
        "novelty": "class_weights present yardstick.weights yardstick.offsets",
        **dict.fromkeys(["novelty.inputs", "novelty.units"], "origin scale lift"),
        **dict.fromkeys(["novelty.centres", "novelty.added"], "inputs units size counts"),
        "reference": "novelties count",
        **dict.fromkeys(["reference.training", "reference.validation", "reference.inputs"], _KEYS),
        "correlation": "rows loadings",
        "columns": "seen held_out new",
        **dict.fromkeys(["columns.each", "columns.whole"], _SKETCH),
        "columns.summaries": "centre scale axes variances",
        "conformal": "rows slots groups",
        **dict.fromkeys(["conformal.thresholds", "conformal.acceptance"], "keys scores"),
        "alarms": "rows novelties.keys novelties.scores",
        "tracking": "rows log_factors",
    },
    3: {
        "stamp": "precise settings bounds",
        "process.known": "centre directions checks log_factor",
        "process.others": "columns relative knots rises level",
        **dict.fromkeys(["process.widening", "predictive.widening"], "knots rises"),
        "predictive": "recent new_id_radius spread.most_scale edges.values edges.shares",
        "predictive.ramps": "slopes offsets height",
        **dict.fromkeys(["predictive.repeated", "predictive.new_ids"], f"{_SCALE} most_scale"),
        "gram": "smoother",
        "exposure": "power log_unit floor slope rectified",
        "counts.counts": "bias process_weight smoother_weight log_usual log_dispersion log_spread "
        "tail skew",
        "tracked_groups": "keys rows log_factors",
    },
    4: {
        "stamp": "glance",
        "probe": "inputs",
        "process.one_hot": "unset steps members complete shares",
        "predictive": "edges.beyond evidence intercept later_rows votes.latent",
        "predictive.doubt": "level growth middle usual",
        "estimates": "rows thresholds.keys thresholds.scores rates",
        "conformal": "selection.keys selection.scores effective_rows learnt censored",
        "columns": "shares",
        "predictive.later": f"{_SCALE} most_scale",
        "predictive.tails": "totals rows scores sizes widening",
        "predictive.split": "factor floor odds fixed_noise",
        "counts.counts": "follows",
        **dict.fromkeys(["tracking", "tracked_groups"], "lengths margins.scores margins.extra"),
    },
}
_REMOVED = {3: {"predictive.gram"}, 4: {"predictive.recent", "predictive.scores"}}


def arrays_of(version: int) -> set[str]:
    added = {f"{start}.{end}" for start, ends in _ADDED[version].items() for end in ends.split()}
    return added | (arrays_of(version - 1) - _REMOVED.get(version, set()) if version > 1 else set())
