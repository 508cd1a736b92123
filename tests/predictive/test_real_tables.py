"""`predictive()` on large tables, and with edges, ids and clusters."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from scipy import integrate, stats

from keras_nnip import UncertaintyWarning, attach, calibrate, conformalize, track, update
from keras_nnip._likelihoods.johnson_su import Warped
from keras_nnip._predictive.clusters import design_effect
from tests import support

pytestmark = pytest.mark.slow


def _first_column(columns=3, **head):
    plain = keras.Sequential([keras.Input((columns,)), layers.Dense(1)])
    plain.set_weights([np.eye(columns, 1), np.zeros(1)])
    return attach(plain, **{"num_points": 16, **head})


def _coverage(model, x, y):
    low, high = (np.ravel(end).astype(float) for end in model(x).interval(0.9))
    return np.mean((low <= y) & (y <= high))


def _wave(rows, seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, 3)).astype("float32")
    mean = x[:, 0] + np.sin(2 * x[:, 1])
    return x, mean + rng.normal(size=rows), mean


def test_the_centre_learns_from_all_the_rows_and_update_weighs_them_alike():
    model, (x, y, _), (new, _, truth) = _first_column(), _wave(40_000, 0), _wave(2000, 1)

    def centre():
        return np.ravel(model(new).predictive().mean())

    calibrate(model, x[:4000], y[:4000])
    few = np.std(centre() - truth)
    calibrate(model, x[:30_000], y[:30_000])
    before = centre()
    assert np.std(before - truth) < 0.8 * few
    update(model, x[30_000:], y[30_000:] + 1)
    assert np.mean(centre() - before) == pytest.approx(0.25, abs=0.02)


def test_rows_one_at_a_time_move_the_centre_as_they_do_together():
    (x, y, mean), found = _wave(540, 0), []
    x[500:], y[500:] = x[:40], y[500:] - mean[500:] + mean[:40]
    for size in (1, 40):
        model = _first_column()
        calibrate(model, x[:500], y[:500])
        for start in range(500, 540, size):
            update(model, x[start : start + size], y[start : start + size] + 1)
        found.append(model(x).predictive().loc)
    np.testing.assert_allclose(*found, atol=0.02)


@pytest.mark.parametrize("seed", range(4))
def test_a_warped_with_edges_is_a_johnson_su_with_two_gaps_closed(seed):
    rng = np.random.default_rng(seed)
    tail, skew, (below, above) = rng.uniform(0.2, 1), rng.uniform(-0.7, 0.7), rng.uniform(0.3, 1, 2)
    root = np.sqrt(1 - skew**2)
    latent = stats.johnsonsu(-np.arctanh(skew) / tail, 1 / tail, -skew / tail, root / tail)
    values = 0, 1, tail, skew, -np.inf, np.inf
    edges = {"lower_edge": -0.5, "upper_edge": 0.7, "lower_gap": below, "upper_gap": above}
    dist = Warped(
        *(tf.constant(v, tf.float64) for v in values),
        **{k: tf.constant(v, tf.float64) for k, v in edges.items()},
    )
    masses = np.diff(latent.cdf([[-0.5 - below, -0.5], [0.7, 0.7 + above]]))[:, 0]
    np.testing.assert_allclose(dist.prob(np.array([-0.5, 0.7])), masses, rtol=1e-6)
    y, stretch = np.array([-1, 0.1, 1.2]), 1 + (below + above) / 1.2
    w = np.array([-0.5 - below - 0.5 * stretch, 0.1, 0.7 + above + 0.5 * stretch])
    np.testing.assert_allclose(
        dist.log_prob(y), latent.logpdf(w) + np.log([stretch, 1, stretch]), rtol=1e-6
    )
    np.testing.assert_allclose(dist.quantile(latent.cdf(w)), y, rtol=1e-6)
    z = np.linspace(-9, 9, 200_001)
    mean, square = (
        integrate.trapezoid(dist._at_score(z) ** n * stats.norm.pdf(z), z) for n in (1, 2)
    )
    np.testing.assert_allclose([dist.mean(), dist.variance()], [mean, square - mean**2], atol=1e-5)


def _spending(rows, seed, edge=0.1):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, 3)).astype("float32")
    return x, np.maximum(x[:, 0] + 0.5 * rng.normal(size=rows), edge)


@pytest.mark.filterwarnings("ignore:.*(Most targets given|replaced the guarantee)")
def test_a_shared_edge_has_a_mass_that_conformalize_and_track_may_pass():
    model, (x, y) = _first_column(), _spending(2000, 1)
    summary = calibrate(model, *_spending(1500, 0), validation_data=_spending(400, 2))
    assert summary.edges == ((0, pytest.approx(0.1), pytest.approx(0.54, abs=0.03)),)
    assert "point mass at 0.1 (5" in str(summary) and summary.warnings == ()
    predictive = model(x).predictive()
    assert np.mean(predictive.prob(0.1)) == pytest.approx(np.mean(y == 0.1), abs=0.03)
    assert np.isfinite(predictive.log_prob(y - 3)).all() and np.max(predictive.cdf(0.09)) < 1e-3
    assert 0.9 < _coverage(model, x, y) < 0.98  # in float64, whose 0.1 lies below float32's
    lower = [_spending(1500, seed, edge=-1) for seed in (3, 4)]
    track(model, *lower[0])
    assert _coverage(model, *lower[1]) > 0.85
    conformalize(model, *lower[0])
    assert _coverage(model, *lower[1]) > 0.88


@pytest.mark.parametrize("batch_size", [None, 4])
def test_conformalize_does_not_let_rows_on_an_edge_pay_for_the_others(batch_size):
    model, (x, y) = _first_column(), _spending(4000, 1, 0.5)
    calibrate(model, *_spending(1500, 0, 0.5))
    conformalize(model, *_spending(1500, 2, 0.5), batch_size=batch_size)
    high = x[:, 0] > 1.3
    assert _coverage(model, x, y) > 0.9 and 0.85 < _coverage(model, x[high], y[high]) < 0.95


@pytest.mark.parametrize(("edge", "bounds"), [(0, (None, None)), (0, (0, None)), (-2.4, None)])
def test_no_edge_is_found_where_it_is_turned_off_a_bound_or_rare(edge, bounds):
    assert calibrate(_first_column(bounds=bounds), *_spending(1000, 0, edge)).edges == ()


@pytest.mark.parametrize("validation_ids", [range(200), range(200, 400)], ids=["known", "new"])
def test_known_and_new_ids_are_both_covered_whichever_were_validated(validation_ids):
    rng = np.random.default_rng(0)
    effects = rng.normal(size=2000)

    def rows(ids):
        x = rng.normal(size=(len(ids), 2)).astype("float32")
        return [x, np.c_[ids]], x[:, 0] + effects[ids] + 0.5 * rng.normal(size=len(ids))

    numbers, ids = keras.Input((2,)), keras.Input((1,), dtype="int64")
    vectors = layers.Embedding(201, 2)(layers.IntegerLookup(vocabulary=np.arange(200))(ids))
    hidden = layers.Dense(16, "relu")(layers.Concatenate()([numbers, layers.Flatten()(vectors)]))
    plain = keras.Model([numbers, ids], layers.Dense(1)(hidden))
    training = rows(np.repeat(range(200), 4))
    plain.compile(keras.optimizers.Adam(0.01), "mse")
    plain.fit(*training, epochs=12, batch_size=64, verbose=0)
    model = attach(plain)
    calibrate(model, *training, validation_data=rows(np.repeat(validation_ids, 2)))
    for x, y in (rows(np.repeat(range(200), 8)), rows(np.arange(400, 2000))):
        normal = np.mean(np.abs(y[:, None] - model(x).mean()) < 1.645 * model(x).stddev())
        assert 0.85 < _coverage(model, x, y) < 0.96 and 0.85 < normal < 0.96


def _countries(effect):
    rng = np.random.default_rng(0)
    places, effects = rng.normal(size=(300, 4)), effect * rng.normal(size=300)

    def rows(country):
        x = (places[country] + 0.05 * rng.normal(size=(len(country), 4))).astype("float32")
        return x, x[:, 0] + effects[country] + 0.15 * rng.normal(size=len(country))

    return (
        rows(np.repeat(*each)) for each in [(range(50), 20), (range(50), 6), (range(50, 300), 4)]
    )


def test_new_clusters_get_wider_intervals_and_the_user_is_told():
    model, (training, known, new) = _first_column(4, num_points=32), _countries(0.7)
    with pytest.warns(UncertaintyWarning, match="about [45]. clusters.*validation_data"):
        calibrate(model, *training, validation_data=known)
    assert _coverage(model, *new) > 0.85 and 0.85 < _coverage(model, *known) < 0.97
    assert "clusters" not in str(calibrate(model, *training, validation_data=new))


def test_validation_rows_from_a_few_other_groups_give_new_groups_their_level():
    """Taken as 250 independent rows, five groups gave new ones about 75%."""
    model, found = _first_column(num_points=32), []

    def groups(rng, count, size):
        group = np.repeat(np.arange(count), size)
        x = rng.normal(size=(count, 3))[group] + 0.1 * rng.normal(size=(count * size, 3))
        effect = 0.5 * rng.normal(size=count)[group]
        return x.astype("float32"), x[:, 0] + effect + 0.1 * rng.normal(size=count * size)

    for rng in map(np.random.default_rng, range(10, 14)):
        calibrate(model, *groups(rng, 30, 50), validation_data=groups(rng, 5, 50))
        found += [_coverage(model, *groups(rng, 400, 3))]
    assert 0.84 < np.mean(found) < 0.97


@pytest.mark.parametrize("shift", [0.3, 3.0])
def test_a_new_level_in_the_validation_rows_counts_once_and_lasts_through_updates(shift):
    """The shape and the centre once each moved by it, and intervals then held almost no row."""
    rng, model = np.random.default_rng(0), _first_column()

    def rows(count, level):
        x = rng.normal(size=(count, 3)).astype("float32")
        return x, x[:, 0] + level + 0.2 * rng.normal(size=count)

    calibrate(model, *rows(1200, 0), validation_data=rows(400, shift))
    x, y = rows(2000, shift)
    for count in (0, 500, 3000):
        if count:
            update(model, *rows(count, shift))
        assert abs(np.mean(np.ravel(model(x).predictive().mean()) - y)) < 0.05
        assert 0.86 < _coverage(model, x, y) < 0.96


@pytest.mark.parametrize("rows", [2, 40])
def test_one_validation_group_does_not_set_the_level_of_all(rows):
    model, (training, _, new) = _first_column(4, num_points=32), _countries(0.7)
    rng = np.random.default_rng(1)
    x = (0.3 + 0.05 * rng.normal(size=(rows, 4))).astype("float32")
    calibrate(model, *training, validation_data=(x, x[:, 0] + 1 + 0.15 * rng.normal(size=rows)))
    assert _coverage(model, *new) > 0.8


@pytest.mark.parametrize("size, shared", [(1, 0.0), (10, 0.0), (10, 0.5), (25, 0.9)])
def test_the_design_effect_is_that_of_groups_with_a_known_correlation(size, shared):
    rng, group = np.random.default_rng(0), np.repeat(np.arange(1000 // size), size)
    held_out = rng.normal(size=(1000, 3))[group] + 1e-3 * rng.normal(size=(1000, 3))
    own, common = rng.normal(size=(2, 1000, 1))
    errors = np.sqrt(shared) * common[group] + np.sqrt(1 - shared) * own
    found = design_effect(rng.normal(size=(4000, 3)), held_out, errors, chance=0.25, share=1)
    assert found == pytest.approx(1 + (size - 1) * shared, rel=0.2)


def test_clusters_that_share_nothing_but_their_place_get_no_warning():
    training, known, _ = _countries(0)
    assert "clusters" not in str(calibrate(_first_column(4), *training, validation_data=known))


@pytest.mark.parametrize("bounds", [None, (-20, None)])
def test_a_centre_that_misleads_goes_back_to_the_networks(bounds):
    """The training targets were recorded with a fault, which the network does not have."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(300, 3)).astype("float32")
    faulty, drawn = x[:, 0] + np.sin(2 * x[:, 1]), rng.integers(300, size=1500)
    model, y = _first_column(bounds=bounds), x[:, 0] + 0.1 * rng.normal(size=300)
    calibrate(model, x[drawn], faulty[drawn], validation_data=(x, y))
    for rows in (x, rng.normal(size=(1000, 3)).astype("float32")):
        dist, truth = model(rows), rows[:, :1] + 0.1 * rng.normal(size=(len(rows), 1))
        (low, high), predictive = dist.interval(0.9), dist.predictive()
        assert np.std(predictive.quantile(0.5) - rows[:, :1]) < 0.05
        assert np.mean((low <= truth) & (truth <= high)) > 0.85
    assert np.all(predictive.low == (bounds[0] if bounds else -np.inf))


def test_a_fault_in_the_training_targets_widens_new_inputs_of_its_own_output_alone():
    """The first output's were a little off, the second's too clean, and the third's are right."""
    rng = np.random.default_rng(0)
    x, new = (rng.normal(size=(rows, 3)).astype("float32") for rows in (300, 2000))
    noise, drawn = 0.1 * rng.normal(size=(3, 2000, 3)), rng.integers(300, size=1500)
    y = x[drawn] + noise[0, :1500] * [1, 0, 1] + np.sin(2 * x[drawn, 1:2]) * [0.13, 0, 0]
    model = attach(support.linear(np.eye(3)), num_points=16)
    calibrate(model, x[drawn], y, validation_data=(x, x + noise[1, :300]))
    low, high = model(new).interval(0.9)
    assert np.all(np.mean((low <= new + noise[2]) & (new + noise[2] <= high), 0) > 0.85)
    assert np.median((high - low)[:, 2]) < 0.4


def test_eighteen_clusters_are_found():
    rng = np.random.default_rng(2)
    cluster, places = np.repeat(np.arange(18), 14), rng.normal(size=(18, 3))
    x = (places[cluster] + 0.02 * rng.normal(size=(252, 3))).astype("float32")
    y = x[:, 0] + rng.normal(size=18)[cluster] + 0.1 * rng.normal(size=252)
    assert "about 18 clusters" in str(calibrate(_first_column(), x, y))


def test_a_bias_of_a_hundredth_of_the_targets_sd_does_not_cost_the_centre():
    """Rare spikes pull the mean, which the fitted shape cannot follow."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(7000, 3)).astype("float32")
    spikes = 0.3 * (rng.random(7000) < 0.04) - 0.012
    y = x[:, 0] + 0.05 * np.sin(2 * x[:, 1]) + spikes + 0.005 * rng.normal(size=7000)
    model = _first_column()
    calibrate(model, x[:4000], y[:4000], validation_data=(x[4000:], y[4000:]))
    wave = model(x).predictive().quantile(0.5) - x[:, :1]
    assert np.std(wave - 0.05 * np.sin(2 * x[:, 1:2])) < 0.015


@pytest.mark.parametrize("copies", [0, 300])
def test_a_skewed_target_keeps_its_mean_without_validation_rows(copies):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(6000, 3)).astype("float32")
    y = x[:, 0] + rng.lognormal(size=6000) - np.exp(0.5)
    model, rows = _first_column(), np.r_[:4000, np.tile(np.arange(copies // 10), 10)]
    calibrate(model, x[rows], y[rows])
    assert abs(np.mean(model(x[4000:]).predictive().mean() - x[4000:, :1])) < 0.05 * y.std()


def test_the_mean_of_a_very_long_tail_does_not_cost_the_short_side_its_level():
    rng, model = np.random.default_rng(0), _first_column()
    y = rng.lognormal(0, 1.7, 12_000) * (rng.random(12_000) < 0.8)
    x = (y.mean() + rng.normal(size=(12_000, 3)) / 10).astype("float32")
    calibrate(model, x[:6000], y[:6000], validation_data=(x[6000:8000], y[6000:8000]))
    predictive = model(x[8000:]).predictive()
    assert np.mean(predictive.prob(0.0)) == pytest.approx(0.2, abs=0.07)
    assert np.mean(predictive.mean()) == pytest.approx(y[:8000].mean(), abs=0.03 * y.std())


def test_a_spike_in_the_middle_does_not_cost_the_interval_its_level():
    rng, model = np.random.default_rng(0), _first_column()
    x = (rng.normal(size=(9000, 3)) / 10).astype("float32")
    y = np.where(rng.random(9000) < 0.5, 0, rng.normal(3 * x[:, 0]))
    calibrate(model, x[:3000], y[:3000], validation_data=(x[3000:6000], y[3000:6000]))
    assert _coverage(model, x[6000:], y[6000:]) == pytest.approx(0.9, abs=0.025)


@pytest.mark.parametrize("bounds", [None, (0, 1)])
@pytest.mark.parametrize(("seed", "threshold"), [(0, 0), (0, 1.8), (1, 1.8)])
def test_a_target_of_two_values_has_the_moments_of_a_coin(seed, threshold, bounds):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(800, 3)).astype("float32")
    y = (x[:, 0] + 0.7 * rng.normal(size=800) > threshold).astype("float32")
    model = attach(
        support.trained(x[:600], y[:600], (16,), steps=100), bounds=bounds, num_points=16
    )
    calibrate(model, x[:600], y[:600], validation_data=(x[600:], y[600:]))
    mean, sd = (np.ravel(f()) for p in [model(x).predictive()] for f in (p.mean, p.stddev))
    assert mean.min() > -0.01 and mean.max() < 1.01 and sd.max() < 0.51
    assert mean.mean() == pytest.approx(y.mean(), abs=0.02)


def test_groups_that_share_one_input_are_covered_when_new():
    rng = np.random.default_rng(0)
    places, effects = rng.normal(size=(700, 4)).astype("float32"), 0.7 * rng.normal(size=700)

    def rows(group):
        return places[group], places[group, 0] + effects[group] + 0.15 * rng.normal(size=len(group))

    model, known = _first_column(4, num_points=32), np.arange(150)
    calibrate(model, *rows(np.repeat(known, 15)), validation_data=rows(np.repeat(known, 3)))
    for group in (np.repeat(known, 5), np.arange(150, 700)):
        assert 0.84 < _coverage(model, *rows(group)) < 0.96
