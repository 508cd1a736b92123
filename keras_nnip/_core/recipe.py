"""The tuned constants of calibration, grouped by the step that reads them.

None is read at prediction, so none is part of the saved format. A constant that stands beside its
code instead is part of the format, guards against rounding, steers a search, or only bounds time
and memory.
"""

from typing import NamedTuple

import numpy as np


class WildRecipe(NamedTuple):
    """Setting wild values aside. A gap is the ratio of two neighbouring values' distances."""

    most_wild_share: float = 0.06  # of a column; more are part of its distribution
    least_wild_gap: float = 3.0
    plain_gap: float = 30.0  # so wide that it needs no test
    wild_evidence: float = 8.0  # minus the log chance that a heavy tail leaves such a gap
    largest_index: float = 5.0  # about a Normal's tail index; an estimate above it is chance
    least_bulk: int = 10  # the values that are needed to judge a tail
    bulk_per_tail_value: int = 10  # the tail is the largest one in this many
    few_inputs: int = 5  # more different values above a modest gap are a segment of the data
    wide_layer: int = 256  # in more of a layer's outputs, only a row's length is judged
    noticeable_share: float = 0.01  # of the rows: to set more aside gets a warning
    least_tail_share: float = 0.005  # of the rows: fewer wild targets on one side get no tail

    # In `update`, a target is wild if both it and its error are this many sds out.
    absurd_target: tuple[float, float] = (100, 20)
    outlying_error: float = 5  # enough, if the target stands out among the new ones
    absurd_input: float = 200  # times the furthest inducing point's distance
    # A small update cannot show a heavy tail, so less will do for its lone rows. More are a change.
    lone_target: tuple[float, float] = (6, 10)
    lone_rows: int = 2
    small_update: int = 100

    # Of the rows that stay, a few may have errors up to this many times the next largest.
    most_pull: float = 3.0
    odd_share: float = 0.002


class CopyRecipe(NamedTuple):
    """Finding near-copies of rows, and validation rows that repeat training rows."""

    copy_gap: float = 3.0  # other neighbours are at least this many times as far as a copy
    copy_reach: float = 0.5  # the most that a copy differs in any column, in its sds
    directions: int = 16  # wider rows are projected onto this many
    neighbours: int = 24
    judged_rows: int = 1024
    augmented_share: float = 0.6  # of rows with near-copies, above which they are merged
    rare_ties: float = 0.01  # targets that tie less often are continuous, so a tie shows a copy
    leak_radius: float = 3.0  # times the median distance of the leaked copies that were found
    surprise: float = 4.0  # repeats this many standard errors above their own rate are a leak
    # Repeated inputs get their own scale if these shares of whole rows, or of inputs, repeat.
    least_repeats: tuple[float, float] = (0.05, 0.8)
    # Inputs recur by nature if a smaller share than this, or fewer than this many, are distinct;
    distinct_share: float = 0.9
    distinct_inputs: int = 30
    shuffled_matches: float = 0.2  # or if shuffling each column gives back this share of them


class RangeRecipe(NamedTuple):
    """Targets that are missing or censored."""

    rounds: int = 3  # Newton steps for censored targets
    far_margin: float = 1.5  # on the posterior's sd, where no target is exact
    own_share: float = 0.1  # an output that more of the rows lack is fitted to its own rows,
    most_own: int = 16  # in up to this many sets of outputs
    border_share: float = 0.3  # of the exact rows, whose sd is then not usual either
    least_known: int = 10  # targets of each output, or a quarter of the rows
    prior_rows: float = 6.0  # for the usual error of an output that hardly any row has
    far_share: float = 0.06  # of the rows that lack it, which chance may put beyond the others


class PriorRecipe(NamedTuple):
    """The metric, the inducing points, and the hyperparameters of greatest evidence."""

    unit_share: float = 0.1  # the units' part of the variance, relative to the base kernel's
    constant_share: float = 0.05  # of that part, for the constant beside the units
    regression_isotropy: float = 0.05  # the metric's share that ignores the network's gradient
    classifier_isotropy: float = 0.5
    constant_stretch: float = 2.0  # one unit of a constant column, in typical distances
    column_reach: float = 8.0  # a column is scaled to lie within this many units of its mean
    gradient_rows: int = 1024
    axis_steps: int = 2  # of subspace iteration, for wide inputs
    category_rows: int = 512  # that swap their categories, to show how much each matters
    hidden_margin: float = 1.5  # on the error that ids hide, which a linear fit's would understate
    least_shared_ids: int = 20  # rows that repeat an id, to show the noise within one
    new_id_rows: int = 1024  # that are given unseen ids, to show the errors there
    stand_in_rows: int = 1024  # made-up rows, where there is no data
    least_candidates: int = 1024  # the rows among which the points are chosen
    length_rows: int = 2048  # the kernel's length is chosen on these rows and points
    length_points: int = 256
    classifier_length: float = 2.0
    classifier_ridge: float = 0.01  # σ²/s²; the labels' evidence gave about this
    # Candidates for σ²/s². Much below the least, the points' jitter would pass for noise.
    ridges: tuple[float, ...] = tuple(np.logspace(-5, 4, 91))
    evidence_prior_rows: float = 1.0  # keeps a handful of rows from claiming to be noiseless
    ridge_prior_power: float = 1.0  # a prior `ρ^a` on `log ρ`: where few rows cannot tell, noise


class NoiseRecipe(NamedTuple):
    """Noise that depends on the input."""

    least_rows: int = 20
    noise_point_features: int = 96
    noise_unit_features: int = 64
    noise_largest_ratio: float = 50.0  # a residual pulls on the fit no more than one of 7 sd
    noise_least_gain: float = 4.0  # twice the log Bayes factor to gain over a constant
    ridges: tuple[float, ...] = tuple(np.logspace(-2, 5, 36))
    steps: int = 15
    step_size: float = 0.5


class OffsetRecipe(NamedTuple):
    """Counts with an offset. The tuples are in the order of the fields of `Counts`."""

    prior: tuple[float, ...] = (0, 0.5, 0, 0, 0, 0, 0, 0, 1)
    training_sds: tuple[float, ...] = (0, 0, 0, 0, 0.5, 2, 1, 1, 0)
    validation_sds: tuple[float, ...] = (0.03, 0.4, 0.4, 1, 0.3, 1, 0.7, 0.7, 0)
    most_sds: float = 8.0
    steps: int = 40


class ScalingRecipe(NamedTuple):
    """The factors on the first GP's variance."""

    far_margin: float = 2.0  # away from the data, the kernel's own assumptions fail too
    cap_quantile: float = 0.95  # of the training rows' variance; above it, a row is far away
    scale_prior_rows: float = 1.0
    validation_prior_rows: float = 15.0  # the training rows' estimate counts as this many
    least_noise_share: float = 0.1  # of the evidence's noise, once `k - Q` is taken out of it
    noise: NoiseRecipe = NoiseRecipe()


class SmootherRecipe(NamedTuple):
    """The second GP, whose means move `predictive()`."""

    smoother_start: float = 0.35  # one over the length scale, before the relevance is learnt
    relevance_rows: int = 512
    relevance_targets: int = 32
    relevance_steps: int = 25
    relevance_degrees: float = 4.0  # of the Student's t prior on a relevance's log
    log_relevance_range: tuple[float, float] = (-9, 5)
    log_ridge_range: tuple[float, float] = (-14, 4)
    log_ridge_start: float = -4.0
    ramps_per_column: int = 24
    least_ramp: float = 1e-3  # in the column's sds; float32 would blur a shorter one
    ramp_height: float = 0.06  # where the kernel's sd is 1
    ramp_margin: float = 0.99  # they go if the error without them is below this share
    vacant_share: float = 1 / 8  # of the places for points, kept for later rows
    blends_per_row: int = 3  # the most, where there is room
    radius_quantile: float = 0.98  # of the training rows' distances to a point; beyond it is far
    ridges: tuple[float, ...] = tuple(np.logspace(-7, 2, 37))
    # A fit that nearly interpolates goes far wrong on a few rows, which a mean error hardly shows.
    ridge_doubt: tuple[float, float] = (1e-3, 0.015)  # below this, errors count `ρ^-a` times
    ridge_targets: int = 2**14  # a ridge is chosen on this many, but on no fewer rows than this:
    least_ridge_rows: int = 256
    ridge_growth: float = 0.1  # in the log of the rows, after which `update` checks the ridge
    evidence_margin: tuple[float, float] = (2.0, 0.02)  # twice the nats that it may lose, and a row


class ScaleRecipe(NamedTuple):
    """The scale and shape of `predictive()`. Priors are precisions, to which a row adds about 1."""

    shift_prior: float = 100.0
    level_prior: float = 60.0
    scale_prior: float = 30.0
    shape_prior: float = 8.0
    count_shape_prior: float = 40.0  # a few values tell less of a shape
    prior_degrees: float = 10.0  # a Student's t, so that rows which plainly disagree overrule it
    training_prior_share: float = 0.3  # of those priors, in the first fit, to training rows
    resolution: float = 0.05  # half the interval that a target counts as, in mean absolute errors
    outer_knot: float = 0.02  # a quantile of the centres
    even_knots: float = 0.2  # how far the knots move from quantiles towards even spacing
    most_targets: int = 2**15  # it is fitted to this many, but to no fewer rows than this:
    least_rows: int = 200
    least_population: int = 10  # of the validation rows, to refit its scale
    most_training_rows: int = 1500
    optimism_rows: float = 10.0  # the numbers fitted to the training rows, besides the relevances
    validation_optimism_rows: float = 2.0
    most_optimism: float = 0.5
    new_id_margin: float = 1.2  # other columns may tell the network of a training row's category
    category_rows: int = 5  # a new category's validation rows err together, and count as no more
    remembered_rows: int = 4096  # in `update`, the scale counts as half the rows, but as no more
    steps: int = 200
    settled: float = 0.003  # it stops once a step would gain fewer nats than this
    # Where the shape cannot fit, the scale keeps this coverage within these standard errors,
    kept_level: tuple[float, float] = (0.9, 1.5)
    # and the offset keeps the mean within this share of the target's sd, or of a smaller count.
    tolerated_bias: float = 0.015


class SplitRecipe(NamedTuple):
    """The Normal's variance, and its two parts."""

    prior_rows: float = 100.0  # for a factor of 1 on `predictive()`'s variance, under a light tail
    usual_floor: float = 0.1  # the share of that variance that is the same in all rows,
    floor_prior: float = 10.0  # and twice the nats that a change of 1 in it costs
    most_ratio: float = 1.5  # of the mean variance to the mean squared error
    least_weight: float = 0.05  # that the network and the smoother are each taken to have
    most_share: float = 0.75  # of that variance, that is the centre's own error


class ClusterRecipe(NamedTuple):
    """Finding clusters of rows, and widening `predictive()` between them."""

    neighbours: tuple[int, ...] = (2, 3, 5)  # that each row is joined to, in turn
    largest_share: float = 1 / 8  # of the rows, in one cluster
    least_share: float = 0.7  # of the rows, in all of them
    least_clusters: int = 16
    least_rows: int = 12  # in the average one
    least_ratio: float = 1.5  # of the mean's move to its leave-one-out error
    least_move: float = 0.15  # in the target's sds
    nearest_quantile: float = 0.05  # of the left-out rows' distances, where the widening starts,
    start_quantiles: tuple[float, float] = (0.55, 0.995)  # but within these of the usual ones
    knot_quantile: float = 0.25  # of each third of those distances, where its errors apply
    margin: float = 1.1  # a piece may be only part of a cluster
    apart_quantile: float = 0.75  # of the usual distances; validation rows beyond it are of others
    least_step: float = 1.2  # the ratio of one knot to the last


class PredictiveRecipe(NamedTuple):
    """The centre of `predictive()`."""

    least_rows: int = 20  # with fewer, it is the Normal
    network_doubt: float = 1.25  # on the guess of the network's error, without validation rows
    weight_sharpness: float = 4.0  # how fast the network's weight falls as that guess grows
    error_floor: float = 0.1  # of the usual error, added to each before its log is smoothed
    centre_prior: float = 20.0  # on the weights of the network and of its residuals' mean
    stacking_steps: int = 8
    learn_from_validation: bool = True  # once they have set the scale, the centre takes them in
    least_edge_share: float = 0.05  # of the targets, and this many different rows:
    least_edge_rows: int = 5
    most_beyond_edge: float = 0.05  # of the rows on an edge; when `update` has seen more, it ends
    net_rows: int = 64  # validation rows, for the safety net; it acts at these standard errors:
    net_errors: float = 3.0
    net_loss: float = 0.01  # of the CRPS; a smaller loss is not worth a word to the user
    net_bias: float = 0.03  # of the target's sd; twice what the scale's fit tolerates
    far_factors: tuple[float, float, float] = (0.7, 0.3, 0.5)  # see `LocationScale.far`
    smoother: SmootherRecipe = SmootherRecipe()
    scale: ScaleRecipe = ScaleRecipe()
    split: SplitRecipe = SplitRecipe()
    clusters: ClusterRecipe = ClusterRecipe()


class ClassRecipe(NamedTuple):
    """A classifier's logits, and the doubt about them."""

    cap_quantile: float = 0.999  # of ordinary rows' variance; above it, a row is far away
    tempering: float = 2.0  # each further cap adds this to the square of what divides the logits
    usual_margins: tuple[float, float] = (0.3, 10.0)  # of logits that need no scaling to be fitted
    curvature: float = 0.2  # a typical `p (1 - p)`: the GP classifier's ridge over the regression's
    steps: int = 40
    slope_sd: float = 2.0  # of the factor on the network's logits alone
    # The priors of the factors on the network's logits, `μ`, `log μ` and `g`.
    factors: tuple[float, ...] = (0.4, 0.0, 0.3, 0.3)
    factor_sds: tuple[float, ...] = (0.4, 1.0, 0.4, 0.4)
    line_sd: float = 3.0  # of the biases' level, and of their slope in the log of the rates
    bias_sd: float = 0.2  # of each bias about that line,
    bias_degrees: float = 3.0  # with these degrees of freedom
    mix_p_value: float = 1e-3  # below it, the validation rows have another mix of classes
    posterior_share: float = 0.45  # of the GP classifier's variance; the rest is averaged away
    # At these factors on the network's logits, these shares of its squared gap to the smoother.
    gap_shares: tuple[tuple[float, float], ...] = ((0, 0.6), (0.18, 0.54))
    doubt_growth: float = 0.2  # of the level, for each squared unit of log odds
    most_doubt: float = 4.0


class CorrelationRecipe(NamedTuple):
    """The correlation of the outputs' errors."""

    least_validation_rows: int = 30
    rows_per_factor: int = 4
    most_side: int = 512  # the smaller side of the matrix that is factorised
    largest_error: float = 6  # in sds: one wild row would otherwise set every correlation


class NoveltyRecipe(NamedTuple):
    """Novelty from directions, and the novelty of ordinary rows."""

    least_rows: int = 20
    lift: float = 0.1  # a constant coordinate beside a row, relative to a typical row's length
    lloyd_steps: int = 2
    class_ridge: float = 0.1
    variance_weight: float = 0.25  # in the mix, where the other three signals have 1
    handicaps: tuple[float, float] = (1.5, 3.0)  # taken off the variance's and the length's scores
    ordinary_rows: int = 1024
    enough_rows: int = 100  # the 95th percentile of fewer validation rows is mostly chance
    folds: int = 4  # of training rows, which then stand in for validation rows
    fold_rows: int = 400
    stand_ins_per_row: int = 3  # training rows, for each validation row short of enough
    alike_p_value: float = 1e-3  # above it, an update's rows are taken to be like the old ones
    alike_quantile: float = 0.9  # its fall then lowers the old rows' novelties too


class DriftRecipe(NamedTuple):
    """The summary of the training rows that `audit` compares with."""

    column_reach: float = 8.0  # as in `PriorRecipe`
    axis_rows: int = 512
    most_axis_share: float = 1 / 3  # of the rows; the rest are measured along the axes
    axis_steps: int = 3
    ridge: float = 0.03  # on each variance, so that ties between one-hot columns do not rule
    least_validation_rows: int = 30


class AdviceRecipe(NamedTuple):
    """When the report warns."""

    judged_rows: int = 1024
    few_rows: int = 50
    few_validation_rows: int = 30
    useful_share: float = 0.5  # of the prior, which the units must explain
    safe_weights_a_row: float = 0.25  # weights hide about their share of the noise: 90% coverage
    least_coverage: float = 0.93  # of the 95% interval, less two standard errors
    nll_margin: float = 0.03  # over the baseline's, besides chance
    memorised: float = 0.98  # the mean top probability on the training rows
    negative_share: float = 0.1  # of the intervals that reach below 0, on this many rows:
    negative_rows: int = 512
    resolved_errors: float = 4  # in rounding errors, which then widen a 90% interval by 15%

    # Targets that are not what the network predicts.
    mismatch_rows: int = 30
    worse_than_a_constant: float = 5
    large_bias: tuple[float, float] = (0.5, 0.2)  # of the RMSE, and of the targets' sd
    one_sided_share: float = 0.8
    log_rate: tuple[float, float] = (0.2, 0.3)  # the relative error of `exp(f)`; the bias, in sds
    usual_slopes: tuple[float, float] = (0.55, 1.9)  # of the targets on the predictions,
    clear_correlation: float = 0.85  # where they are this correlated


class Recipe(NamedTuple):
    """In the order of the steps."""

    wild: WildRecipe = WildRecipe()
    copies: CopyRecipe = CopyRecipe()
    ranges: RangeRecipe = RangeRecipe()
    prior: PriorRecipe = PriorRecipe()
    scaling: ScalingRecipe = ScalingRecipe()
    novelty: NoveltyRecipe = NoveltyRecipe()
    offsets: OffsetRecipe = OffsetRecipe()
    predictive: PredictiveRecipe = PredictiveRecipe()
    classes: ClassRecipe = ClassRecipe()
    correlation: CorrelationRecipe = CorrelationRecipe()
    drift: DriftRecipe = DriftRecipe()
    advice: AdviceRecipe = AdviceRecipe()
