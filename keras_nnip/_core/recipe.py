"""The tuned constants of calibration. Code reads them from `RECIPE`.

Numbers that need not differ are one number, in the first three groups. The other groups follow the
steps of a calibration. `benchmarks.ablation` measures what each mechanism buys.

Prediction reads none of them, so they are no part of the saved format. A constant that stands
beside its code is part of that format, guards against rounding, or only bounds time and memory.
"""

from typing import NamedTuple

import numpy as np


class RowCounts(NamedTuple):
    """How many rows are needed to show something, and how many are worth the time."""

    lone: int = 2  # so few odd rows are slips, and no pattern
    handful: int = 5  # the fewest that can share a value by more than chance
    few: int = 10  # the fewest that show a size, such as a scale or a tail
    least: int = 20  # the fewest that a function of the inputs is fitted to
    fair: int = 30  # the fewest validation rows that can overrule the training rows
    enough: int = 100  # the fewest that show a high quantile or a variance well
    per_parameter: int = 4  # with fewer rows for each parameter, a fit may have memorised them
    costly: int = 512  # the most for a step that is cubic in them, or runs the network many times
    judged: int = 1024  # the most for an estimate of a share, a quantile or a mean
    fitted: int = 2048  # the most for a fit of a few dozen numbers
    most_targets: int = 2**15  # many outputs get fewer rows, so that a fit has this many targets,
    least_fitted: int = 256  # but never fewer rows than this


class Shares(NamedTuple):
    """What the words "rare", "most" and so on mean, as shares of the rows."""

    tail: float = 0.005  # fewer odd rows are slips, which neither get a tail nor may rule a fit
    rare: float = 0.01
    small: float = 0.05
    minor: float = 0.1
    most: float = 0.7
    bulk: float = 0.8
    ordinary: float = 0.98  # a row that lies farther out than this share of the rows is far


class Common(NamedTuple):
    """Thresholds and settings that several steps share."""

    surprise: float = 4.0  # standard errors, beyond which repeats or swapped labels are no chance
    p_value: float = 1e-3  # below it, two sets of rows are taken to differ
    gap: float = 3.0  # a distance or an error this many times the next one stands apart from it
    outlying_sds: float = 6.0
    absurd_sds: float = 100.0
    margin: float = 1.5  # a safety factor, on an error that the rows cannot show
    small_margin: float = 1.25  # and on one that they show a little too small
    floor: float = 0.1  # the share of the usual error that even the quietest row has
    # The candidates for a ridge, which is the noise's variance over the signal's.
    ridges: tuple[float, ...] = tuple(np.logspace(-7, 5, 49))
    usual_ridge: float = 0.01  # for where it cannot be fitted, and to start a search from
    degrees: float = 4.0  # of freedom of the Student's t priors on relevances and on biases
    most_columns: int = 16  # for a costly step; more are thinned out, or projected onto this many
    search_steps: int = 40  # of L-BFGS
    reweighting_steps: int = 12  # of iteratively reweighted least squares
    rounds: int = 3  # of subspace iteration, and of Newton steps on censored targets


class Screening(NamedTuple):
    """Setting aside wild values, and finding copies of rows."""

    most_wild_share: float = 0.06  # of a column; more values than that are part of its distribution
    plain_gap: float = 30.0  # a gap between two distances that is too wide to need a test
    wild_evidence: float = 8.0  # minus the log of the chance that a heavy tail leaves such a gap
    largest_index: float = 5.0  # about a Normal's tail index; an estimate above it is chance
    wide_layer: int = 256  # of a layer with more outputs, only each row's length is judged
    copy_reach: float = 0.5  # the most that a jittered copy differs from its row, in sds
    augmented_share: float = 0.6  # if more of the rows have jittered copies, those are merged


class FirstGP(NamedTuple):
    """The GP that says where errors are large, and which rows are far."""

    unit_share: float = 0.1  # the hidden units' prior variance, over the base kernel's
    regression_isotropy: float = 0.05  # the metric's share that ignores the network's gradient
    classifier_isotropy: float = 0.5
    constant_stretch: float = 2.0  # one unit of a constant column, in typical distances
    column_reach: float = 8.0  # a column is scaled to lie within this many units of its mean
    classifier_length: float = 2.0
    far_margin: float = 2.0  # on the variance above the cap, where the kernel may be wrong too
    noise_features: int = 96  # of the points, and as many of the units, for noise that varies
    noise_step_size: float = 0.5  # whole steps of Fisher scoring would overshoot


class Smoother(NamedTuple):
    """The second GP, whose means give `predictive()` its centre."""

    first_relevance: float = 0.35  # one over the length scale, before the relevances are learnt
    relevance_steps: int = 25
    log_relevance_range: tuple[float, float] = (-9, 5)
    ramps_per_column: int = 20
    least_ramp: float = 1e-3  # in the column's sds; float32 would blur a shorter one
    ramp_height: float = 0.06  # where the kernel's sd is 1
    vacant_share: float = 1 / 8  # of the places for points, kept for the rows of `update`
    blends_per_row: int = 3  # the most points that one row gives, where there is room
    weight_sharpness: float = 4.0  # the network's weight falls as this power of its error
    # `update` raises the ridge once it costs more than these nats, doubled: in all, and for a row.
    evidence_margin: tuple[float, float] = (2.0, 0.02)


class Scale(NamedTuple):
    """The scale and shape of `predictive()`. Priors are precisions, to which a row adds about 1."""

    level_prior: float = 60.0  # of the log scale's intercept, and of the median's shifts
    slope_prior: float = 30.0  # of the log scale's other terms, and of a count's tail and skew
    shape_prior: float = 8.0  # of a real target's tail and skew
    prior_degrees: float = 10.0  # of freedom of those priors
    training_prior_share: float = 0.3  # of those priors, in the first fit, to the training rows
    resolution: float = 0.05  # half the interval that a target counts as, in mean absolute errors
    even_knots: float = 0.2  # how far the knots move from quantiles towards even spacing
    most_optimism: float = 0.5  # the most that is added to the log scale for a fit's own rows
    steps: int = 200
    settled: float = 0.003  # the fit stops once a step would gain fewer nats than this
    kept_level: float = 0.9  # the interval whose coverage is kept where the shape cannot fit,
    kept_errors: float = 1.5  # to within this many standard errors
    tolerated_bias: float = 0.015  # of the mean, in the target's sds or a smaller mean count
    far_factors: tuple[float, float, float] = (0.7, 0.3, 0.5)  # see `LocationScale.far`
    border_share: float = 0.3  # of the exact rows, that may border on rows with no exact target
    cluster_neighbours: tuple[int, ...] = (2, 3, 5)  # that each row is joined to, in turn
    least_clusters: int = 16
    least_cluster_rows: int = 12  # in the average cluster
    least_cluster_move: float = 0.15  # of the mean without a row's cluster, in the target's sds


class Offsets(NamedTuple):
    """Counts with an offset. The tuples are in the order of the fields of `Counts`."""

    prior: tuple[float, ...] = (0, 0.5, 0, 0, 0, 0, 0, 0, 1)
    training_sds: tuple[float, ...] = (0, 0, 0, 0, 0.5, 2, 1, 1, 0)
    validation_sds: tuple[float, ...] = (0.03, 0.4, 0.4, 1, 0.3, 1, 0.7, 0.7, 0)


class Classes(NamedTuple):
    """A classifier's logits, and the doubt about them."""

    cap_quantile: float = 0.999  # of ordinary rows' variance; above it, a row is far away
    usual_margins: tuple[float, float] = (0.3, 10.0)  # of logits that need no scaling to be fitted
    curvature: float = 0.2  # a typical `p (1 - p)`: the GP classifier's ridge over the regression's
    # The priors of the factors on the network's logits, `μ`, `log μ` and `g`.
    factors: tuple[float, ...] = (0.4, 0.0, 0.3, 0.3)
    factor_sds: tuple[float, ...] = (0.4, 1.0, 0.4, 0.4)
    vague_sd: float = 2.0  # of the factor on the network's logits alone, and of the biases' line
    bias_sd: float = 0.2  # of each class's bias about that line
    posterior_share: float = 0.45  # of the GP classifier's variance; the rest is averaged away
    # At these factors on the network's logits, these shares of its squared gap to the smoother.
    gap_shares: tuple[tuple[float, float], ...] = ((0, 0.6), (0.18, 0.54))
    doubt_growth: float = 0.2  # of the doubt, for each squared unit of log odds
    most_doubt: float = 4.0


class Novelty(NamedTuple):
    """`novelty()`, and the summary of the training rows that `audit` compares with."""

    lift: float = 0.1  # a constant coordinate beside a row, relative to a typical row's length
    lloyd_steps: int = 2  # of k-means
    class_ridge: float = 0.1
    variance_weight: float = 0.25  # in the mix, where the other three signals have 1
    handicaps: tuple[float, float] = (1.5, 3.0)  # taken off the variance's and the length's scores
    folds: int = 4  # of training rows, each of which stands in for validation rows in turn
    axis_share: float = 1 / 3  # of the rows choose the principal axes, and the rest are measured
    axis_ridge: float = 0.03  # on each variance, so that ties between one-hot columns do not rule


class Advice(NamedTuple):
    """When the report warns."""

    useful_share: float = 0.5  # of the prior, which the units must explain
    least_coverage: float = 0.93  # of the 95% interval, less two standard errors
    nll_margin: float = 0.03  # over the baseline's, besides chance
    resolved_errors: float = 4  # in rounding errors, which then widen a 90% interval by 15%

    # These are signs of targets that are not what the network predicts.
    worse_than_a_constant: float = 5
    large_bias: tuple[float, float] = (0.5, 0.2)  # of the RMSE, and of the targets' sd
    log_rate: tuple[float, float] = (0.2, 0.3)  # the relative error of `exp(f)`; the bias, in sds
    usual_slopes: tuple[float, float] = (0.55, 1.9)  # of the targets on the predictions,
    clear_correlation: float = 0.85  # where they are this correlated


class Recipe(NamedTuple):
    rows: RowCounts = RowCounts()
    shares: Shares = Shares()
    common: Common = Common()
    screening: Screening = Screening()
    first_gp: FirstGP = FirstGP()
    smoother: Smoother = Smoother()
    scale: Scale = Scale()
    offsets: Offsets = Offsets()
    classes: Classes = Classes()
    novelty: Novelty = Novelty()
    advice: Advice = Advice()


RECIPE = Recipe()


def rows_to_fit(outputs: int) -> int:
    """Many outputs get fewer rows, which bounds a fit's time and memory."""
    return max(RECIPE.rows.most_targets // outputs, RECIPE.rows.least_fitted)
