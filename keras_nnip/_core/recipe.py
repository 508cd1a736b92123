"""The tuned constants of calibration. None is read at prediction, so none is part of the format."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Recipe:
    # The prior
    unit_share: float = 0.1  # the units' part of its variance, relative to the base kernel's
    regression_isotropy: float = 0.05  # the metric's share that ignores the network's gradient
    classifier_isotropy: float = 0.5
    constant_stretch: float = 2.0  # one unit of a constant column, in typical distances
    classifier_length: float = 2.0
    classifier_ridge: float = 0.01  # σ²/s²; the labels' evidence gave about this

    # The evidence
    evidence_prior_rows: float = 1.0  # keeps a handful of rows from claiming to be noiseless
    ridge_prior_power: float = 1.0  # `ρ^a` on `log ρ`: noise, where few rows cannot tell

    # The variance's factors
    far_margin: float = 2.0  # away from the data, the kernel's own assumptions fail too
    cap_quantile: float = 0.95  # of the training rows' variance; above it, a row is far away
    scale_prior_rows: float = 1.0
    validation_prior_rows: float = 15.0  # the worth of the training rows' verdict on the scale
    least_noise_share: float = 0.1  # of the evidence's noise, once `k - Q` is taken out of it

    far_slope: float = 1.0  # the sd, in the targets', that a typical distance beyond the data adds
    hidden_error: float = 1.5  # `p` weights hide at most exp(this p/N) of the squared error
    discounts: tuple[float, ...] = (0.0, 0.3, 0.5, 0.7, 0.85)  # tried on the usual disagreement

    # Input-dependent noise
    noise_point_features: int = 96
    noise_unit_features: int = 64
    noise_largest_ratio: float = 50.0  # a residual pulls on the fit no more than one of 7 sd
    noise_least_gain: float = 4.0  # twice the log Bayes factor to gain over a constant

    # A classifier's `α + βv`, with `β` in units of the typical `1/v`
    temperature_prior: tuple[float, float] = (0.8, 0.2)  # the centre of a log-normal
    least_softening: float = 0.02  # `β` without validation rows,
    softening: float = 0.2  # and what a network that may have overfitted adds to it

    # Wild values
    most_wild_share: float = 0.06  # of a column; more are part of its distribution
    least_wild_gap: float = 3.0  # the ratio of the nearest wild value's distance to the rest's
    wild_evidence: float = 8.0  # minus the log chance that a heavy tail leaves such a gap

    # Copies
    copy_gap: float = 3.0  # other neighbours are at least this many times as far as a copy
    copy_reach: float = 0.5  # the most that a copy differs in any column, in its sds
    augmented_share: float = 0.6  # of rows with near-copies, above which they are merged
    honest_repeats: float = 0.35  # the most that continuous data repeats itself by nature

    # The smoother, whose means refine `predictive()`
    smoother_start: float = 0.35  # one over the length scale, before the relevance is learnt
    relevance_rows: int = 512
    relevance_steps: int = 25
    radius_quantile: float = 0.98  # of the training rows' distances to a point; beyond it is far
    learn_from_validation: bool = True  # once they have set the scale, the centre takes them in

    # A regression's `predictive()`. Priors are precisions; one row adds about 1.
    least_rows: int = 20  # with fewer, it is the Normal
    network_doubt: float = 1.25  # on the guess of the network's error, without validation rows
    centre_prior: float = 20.0  # on the weights of the network and of its residuals' mean
    shift_prior: float = 100.0
    level_prior: float = 60.0
    scale_prior: float = 30.0
    shape_prior: float = 8.0
    count_shape_prior: float = 40.0  # a few values tell less of a shape
    training_prior_share: float = 0.3  # of those, in the fit to training rows that comes first
    resolution: float = 0.05  # half the interval that a target counts as, in mean absolute errors
    optimism_rows: float = 10.0  # fitted numbers besides the relevances, in the training rows
    validation_optimism_rows: float = 2.0
    far_factors: tuple[float, float, float] = (0.7, 0.3, 0.5)  # see `LocationScale.far`

    # A classifier's: on the log of the logits' factor, the votes', the biases' line, and each bias
    logit_priors: tuple[float, float, float, float] = (1.0, 1.0, 0.1, 20.0)

    # Novelty from directions
    lift: float = 0.1  # a constant coordinate beside a row, relative to a typical row's length
    lloyd_steps: int = 2
    class_ridge: float = 0.1
    variance_weight: float = 0.25  # in the mix, where the other three signs have 1
    handicaps: tuple[float, float] = (1.5, 3.0)  # of the variance and the length, on their own
