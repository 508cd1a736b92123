"""A level holds with ties, seen rows and groups, or the call is refused."""

import numpy as np
import pytest
from keras import layers
from scipy import special, stats

from keras_nnip import UncertaintyWarning, calibrate, conformalize, track, update
from keras_nnip._conformal.nonconformity import draws, spread_scores
from keras_nnip._core.sample import SAMPLE_SIZE
from tests import support
from tests.conformal.test_guarantees import NEW, X, Y, inside, quietly

pytestmark = [
    pytest.mark.filterwarnings("error::keras_nnip.UncertaintyWarning"),
    pytest.mark.usefixtures("untraced"),
]
model = support.restoring(support.calibrated)


def joined(*parts):
    return map(np.concatenate, zip(*parts, strict=True))


@pytest.mark.parametrize("rate", [0.02, 0.7, 30])
def test_spread_scores_of_a_right_forecast_are_standard_normal(rate):
    y = np.random.default_rng(0).poisson(rate, (5000, 1))
    ends = special.ndtri(stats.poisson.cdf([y - 1, y], rate))
    # Rows with the same count are all copies here.
    scores = spread_scores(*ends, draws(y[:, 0] * 7919))
    assert np.all((ends[0] <= scores) & (scores <= ends[1]))
    assert stats.kstest(scores[:, 0], "norm").pvalue > 0.01


KINDS = {
    "counts": ({"likelihood": "poisson"}, lambda x, rng: rng.poisson(np.exp(x - 3))),
    "bounds": (
        {"bounds": (0, None)},
        lambda x, rng: np.maximum(x - 2 + rng.normal(size=len(x)), 0),
    ),
    "edges": ({}, lambda x, rng: np.maximum(x - 2 + rng.normal(size=len(x)), 0)),
}


@pytest.mark.parametrize("kind", KINDS)
def test_tied_rows_take_no_coverage_from_risky_rows_or_other_levels(kind):
    (settings, target), rng = KINDS[kind], np.random.default_rng(0)

    def rows(count, seed):
        x = support.table(count, seed=seed)[0]
        return x, target(x[:, 0], rng).astype("float32")

    model, held_out, (x, y) = support.compiled(**settings), rows(2000, 1), rows(20_000, 2)
    quietly(calibrate, model, *rows(2000, 0))
    start, risky = model.get_weights(), x[:, 0] > 2
    conformalize(model, *(part[::-1] for part in held_out))
    backwards = model(NEW).interval()
    for change in (track, conformalize):
        model.set_weights(start)
        change(model, *held_out)
        dist = model(x)
        assert inside(y, dist.interval(0.9))[risky].mean() > 0.83
        assert inside(y, dist.interval(0.99)).mean() > 0.985
        assert inside(y, dist.interval(0.95, side="upper")).mean() > 0.94
    np.testing.assert_allclose(model(NEW).interval(), backwards, 1e-3, 1e-3)


@pytest.mark.parametrize("kind", KINDS)
def test_targets_that_are_mostly_0_do_not_hide_other_units_from_update(kind):
    (settings, target), rng = KINDS[kind], np.random.default_rng(0)
    model, x = support.compiled(**settings), support.table(3000)[0]
    y = target(x[:, 0] + 0.7, rng).astype("float32")
    quietly(calibrate, model, x[:1500], y[:1500])
    with pytest.raises(ValueError, match="At familiar inputs"):
        update(model, x[1500:], 12 * y[1500:])
    quietly(update, model, x[1500:], y[1500:])


def test_seen_rows_are_left_out_and_most_of_them_is_an_error(model):
    fresh, seen, later = (X[:360], Y[:360]), support.table(), support.table(100, seed=7)
    update(model, *later)
    conformalize(model, *fresh)
    wanted, before = model(NEW), model.get_weights()
    for rows in (seen, later):
        for given in (rows, rows[:1], tuple(joined(rows, (X[:50], Y[:50])))):
            with pytest.raises(ValueError, match=r"About \d+% of the rows .* has seen"):
                conformalize(model, *given)
    support.assert_same_weights(model, before)
    x, y = joined([part[:40] for part in seen], fresh, [part[:20] for part in later])
    for given in ((x, y), (iter([(x, y)]),), (x,)):
        with pytest.warns(UncertaintyWarning, match="left out 60 of its 420 rows"):
            assert conformalize(model, *given).conformal_rows == 360
        np.testing.assert_allclose(model(NEW).interval(), wanted.interval(), 1e-4, 1e-4)
        np.testing.assert_allclose(model(NEW).p_value(), wanted.p_value(), atol=3e-3)


def test_repeats_that_come_by_nature_stay(model):
    def rows(count, seed):
        """Half come from 20 common rows."""
        rng, (x, y) = np.random.default_rng(seed), support.table(count, seed=seed)
        common, pick = rng.random(count) < 0.5, rng.integers(20, size=count)
        return np.where(common[:, None], X[pick], x), np.where(common, Y[pick], y)

    quietly(calibrate, model, *rows(600, 10))
    assert conformalize(model, *rows(600, 11)).conformal_rows == 600
    with pytest.warns(UncertaintyWarning, match="left out"):
        leaked = [part[:300] for part in rows(600, 10)]
        assert 520 < conformalize(model, *joined(rows(600, 11), leaked)).conformal_rows < 680


def test_updates_neither_hide_a_leak_nor_make_natural_repeats_into_one(model):
    for start in range(0, 200, 20):
        update(model, X[start:][:100], Y[start:][:100])
    with pytest.raises(ValueError, match="has seen"):
        conformalize(model, *joined(support.table(), (X[-50:], Y[-50:])))

    def rows(count):
        x = rng.integers(4, size=(count, 3)).astype("float32")
        return x, rng.binomial(6, 0.5, count).astype("float32")

    rng = np.random.default_rng(0)
    quietly(calibrate, model, *rows(100))
    for count in (1, 1, 30, 30, 300, 300):
        update(model, *rows(count))
    assert conformalize(model, *rows(2000)).conformal_rows == 2000


def test_of_more_rows_than_it_has_hashes_for_only_those_known_to_be_new_stay(model):
    x, y = support.table(2 * SAMPLE_SIZE, seed=3)
    calibrate(model, x, y)
    with pytest.warns(UncertaintyWarning, match="has seen, or may"):
        assert 450 < conformalize(model, *joined((x[:500], y[:500]), (X, Y))).conformal_rows < 550


def test_groups_and_classes_are_refused_where_the_head_has_none(model):
    groups, by_row = np.arange(999) % 2, np.arange(50) % 2
    for change in (
        lambda: None,
        lambda: conformalize(model, X, Y),
        lambda: (conformalize(model, X, Y, groups=groups), update(model, X[:1], Y[:1])),
        lambda: track(model, X, Y),
    ):
        quietly(change)
        for dist in (model(NEW), model(NEW).total()):
            with pytest.raises(ValueError, match="has no groups"):
                dist.interval(groups=by_row)
    track(model, X, Y, groups=groups)
    with pytest.raises(ValueError, match="Only the plain sum"):
        model(NEW).total([2.0]).interval(groups=by_row)
    classifier = support.mlp(layers.Dense(3), support.head(likelihood="categorical"))
    calibrate(classifier, X[:200])
    for asked, message in [({"groups": by_row}, "has no groups"), ({"by_class": True}, "by_class")]:
        with pytest.raises(ValueError, match=message):
            classifier(NEW).prediction_set(**asked)


@pytest.mark.parametrize("grouped", [True, False])
def test_track_starts_from_each_groups_guarantee_at_every_level(model, grouped):
    def rows(count, seed):
        (x, y), rng = support.table(count, noise=0, seed=seed), np.random.default_rng(seed)
        groups = rng.integers(3, size=count)
        return x, y + np.array([0.1, 0.3, 1.5])[groups] * rng.normal(size=count), groups

    (held_x, held_y, held_groups), (x, y, groups) = rows(3000, 1), rows(6000, 2)
    calibrate(model, *rows(600, 0)[:2])
    conformalize(model, held_x, held_y, groups=held_groups)
    quietly(track, model, x[:3], y[:3], groups=groups[:3] if grouped else None)
    for level, side in [(0.9, "both"), (0.5, "both"), (0.99, "both"), (0.95, "upper")]:
        covered = inside(y, model(x).interval(level, side=side, groups=groups))
        shares = [covered[groups == group].mean() for group in range(3)]
        assert min(shares) > level - 0.12 * np.sqrt(level * (1 - level))
        assert level != 0.9 or max(shares) < 0.94
    track(model, x, y + 2 * (y - np.sin(x[:, 0])))
    wider = inside(y + 2 * (y - np.sin(x[:, 0])), model(x).interval(groups=groups))
    assert wider[groups == 2].mean() > 0.8
