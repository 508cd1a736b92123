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
