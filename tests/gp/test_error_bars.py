"""Whether the error bars are right, on data whose noise is known."""

import keras
import numpy as np
import pytest
from keras import layers
from sklearn.datasets import load_diabetes

from keras_nnip import attach, calibrate, joint, metrics, report, update
from tests import support


def _calibrated(plain, x, y, validation=None, **head_args):
    model = attach(plain, **head_args)
    calibrate(model, x, y, validation_data=validation)
    return model


def _wave(rows, noise, seed=0, gap=False):
    rng = np.random.default_rng(seed)
    x = rng.uniform(-2, 2, (rows, 1)).astype("float32")
    x = x[np.abs(x[:, 0]) > 0.7] if gap else x
    return x, (np.sin(3 * x) + noise(x) * rng.normal(size=x.shape)).astype("float32")


@pytest.mark.parametrize(("method", "activation"), [("full", "relu"), ("units", "tanh")])
def test_the_epistemic_sd_opens_in_a_gap(method, activation):
    x, y = _wave(250, lambda x: 0.2, gap=True)
    model = _calibrated(support.trained(x, y, (40,), activation, rate=0.05), x, y, method=method)
    inside, on_data = (np.sqrt(model(t).epistemic_variance()) for t in (np.c_[[-0.3, 0, 0.3]], x))
    assert inside.mean() > 3 * on_data.mean()


def test_noise_follows_the_input_unless_told_otherwise():
    x, y = _wave(600, lambda x: 0.1 * np.exp(0.7 * x))
    validation = _wave(50, lambda x: 0.1 * np.exp(0.7 * x), seed=1)
    plain, query = support.trained(x, y), np.c_[[-1.2, 0, 1.2]]
    auto, constant, known = (
        np.sqrt(_calibrated(plain, x, y, validation, noise=noise)(query).noise_variance())
        for noise in ("auto", "constant", 0.15)
    )
    np.testing.assert_allclose(auto, 0.1 * np.exp(0.7 * query), rtol=0.3)
    assert np.ptp(constant) == 0
    np.testing.assert_allclose(known, 0.15, rtol=1e-6)


def test_noise_is_about_constant_where_the_data_show_nothing_else():
    x, y = support.table(500)
    noise = np.sqrt(_calibrated(support.trained(x, y, (8,)), x, y)(x).noise_variance())
    assert np.mean(noise) == pytest.approx(0.2, rel=0.1) and np.std(noise) < 0.1 * 0.2


def test_a_deep_network_that_has_memorised_its_rows_still_covers_new_ones():
    (x, y), (test_x, test_y) = support.table(200, 8, 0.5), support.table(2000, 8, 0.5, seed=1)
    plain = support.trained(x, y, (64, 64, 64))
    assert np.std(support.array(plain(x))[:, 0] - y) < 0.05
    assert 0.91 < metrics.Coverage()(test_y, _calibrated(plain, x, y)(test_x)) < 0.99


def test_few_rows_pass_neither_for_noiseless_nor_for_all_that_is_ordinary():
    x, y = (a / a.std(0) for a in load_diabetes(return_X_y=True))
    model, novel = support.mlp(support.head(num_points=64), columns=10), []
    for start in range(0, 400, 40):
        seen = slice(start, start + 60)
        summary = calibrate(model, x[seen], y[seen])
        assert summary.noise_sd[0] > 0.3
        novel += [np.mean(model(np.delete(x, seen, 0)).novelty() > summary.usual_novelty)]
    assert np.mean(novel) == pytest.approx(0.05, abs=0.04)


def test_repeated_rows_are_no_proof_of_low_noise():
    x, y = support.table(100)
    plain = support.trained(x, y)
    once, thrice = (_calibrated(plain, np.tile(x, (n, 1)), np.tile(y, n)) for n in (1, 3))
    np.testing.assert_allclose(support.sd(thrice, x), support.sd(once, x), rtol=1e-3)


def test_outputs_with_unlike_scales_and_noises_each_get_their_own():
    x, y = support.table(600, noise=0)
    noise = np.array([0.03, 0.5])
    y = (y[:, None] + noise * np.random.default_rng(1).normal(size=(600, 2))).astype("float32")
    plain, scale = support.trained(x, y, (16,)), np.array([1e3, 1], "float32")
    plain.layers[-1].set_weights([w * scale for w in plain.layers[-1].get_weights()])
    model = _calibrated(plain, x, y * scale)
    np.testing.assert_allclose(report(model).noise_sd, noise * scale, rtol=0.3)


def test_a_network_that_misfits_the_edges_does_not_make_the_middle_too_sure():
    (x, y), (new, truth) = support.table(600, noise=0.03), support.table(3000, noise=0.03, seed=1)
    dist = _calibrated(support.trained(x, y, (16,)), x, y)(new)
    sd, errors = np.ravel(dist.stddev()), np.abs(truth - np.ravel(dist.mean()))
    assert np.mean((errors < 1.645 * sd)[sd < np.quantile(sd, 0.2)]) > 0.85


def test_validation_rows_set_the_scale_but_never_shrink_it_far_away():
    x, y = support.table(300)
    plain, far = support.trained(x, y, (8,)), np.full((1, 3), 8, "float32")
    alone = _calibrated(plain, x, y)
    noisier, cleaner = (_calibrated(plain, x, y, support.table(400, 3, n, 1)) for n in (0.6, 0.05))
    assert np.median(support.sd(noisier, x)) == pytest.approx(0.6, rel=0.15)
    assert np.median(support.sd(cleaner, x)) < 0.6 * np.median(support.sd(alone, x))
    assert support.sd(cleaner, far) > 0.95 * support.sd(alone, far)
    assert report(noisier).coverage == pytest.approx(0.95, abs=0.03)


@pytest.mark.parametrize(("shift", "factor"), [(100, 1), (0, 1e6), (0, 1e-6)])
def test_the_sd_moves_with_the_target_and_the_readout(shift, factor):
    (x, y), plain = support.table(), support.mlp(layers.Dense(1))
    before = support.sd(_calibrated(plain, x, y, num_points=16), x)
    kernel, bias = plain.layers[-1].get_weights()
    plain.layers[-1].set_weights([factor * kernel, factor * bias + shift])
    after = support.sd(_calibrated(plain, x, factor * y + shift, num_points=16), x)
    np.testing.assert_allclose(after, factor * before, rtol=2e-3)


@pytest.mark.parametrize("method", ["weights", "units"])
def test_the_papers_methods_say_when_they_are_of_no_use(method):
    model = support.mlp(support.head(method=method), columns=30)
    with pytest.warns(UserWarning, match=r"explain only \d+\.\d% of the prior"):
        calibrate(model, *support.table(600, 30))
    assert "explain only" in str(report(model))


@pytest.mark.parametrize("activation", ["relu", "leaky_relu", "tanh"])
def test_weights_needs_no_data_and_follows_the_weights(activation):
    model = keras.Sequential(
        [keras.Input((1,)), layers.Dense(4, activation, bias_initializer="random_normal")]
    )
    model.add(support.head(method="weights", noise=0.1))
    x = np.linspace(-3, 3, 20)[:, None]
    with pytest.warns(UserWarning, match="With no data"):
        first = model(x)
    support.assert_usable(first)
    np.testing.assert_allclose(first.noise_variance(), 0.01, rtol=1e-5)
    model.layers[0].bias.assign([1.0, -1.0, 0.5, 2.0])
    with pytest.warns(UserWarning, match="With no data"):
        second = model(x)
    twin = keras.models.clone_model(model)
    for new, old in zip(twin.trainable_weights, model.trainable_weights, strict=True):
        new.assign(old)
    with pytest.warns(UserWarning, match="With no data"):
        np.testing.assert_allclose(second.stddev(), twin(x).stddev(), rtol=1e-5)
    assert not np.allclose(second.stddev(), first.stddev())


@pytest.mark.parametrize("outputs", [1, 2])
def test_joint_has_the_epistemic_variance_on_its_diagonal(outputs):
    (x, y), model = support.table(), support.mlp(support.head(outputs))
    calibrate(model, x, np.c_[y, x[:, 1]][:, :outputs])
    query = np.r_[x[:5], x[:1], 5 * x[5:8]]
    together, apart = joint(model, query), model(query)
    assert together.event_shape == [9] and together.batch_shape == ([] if outputs == 1 else [2])
    np.testing.assert_allclose(
        together.variance(), np.squeeze(np.transpose(apart.epistemic_variance())), rtol=3e-3
    )
    np.testing.assert_array_equal(together.mean(), np.squeeze(np.transpose(apart.mean())))
    samples = together.sample(5, seed=(0, 1))
    np.testing.assert_allclose(samples[..., 0], samples[..., 5], atol=1e-3)


def test_the_gps_mean_learns_from_update():
    x, y = _wave(200, lambda x: 0.05, gap=True)
    model, new = _calibrated(support.trained(x, y, steps=100), x, y), np.c_[[-0.1, 0, 0.1]]
    update(model, new, np.full(3, 3.0))
    np.testing.assert_allclose(joint(model, new, mean="gp").mean(), 3, atol=0.5)
    np.testing.assert_array_equal(joint(model, new).mean(), model(new).mean()[:, 0])


@pytest.mark.parametrize("method", ["full", "units"])
def test_update_does_not_close_the_error_bars_around_a_wrong_mean(method):
    x, y = _wave(200, lambda x: 0.1)
    model = _calibrated(
        support.trained(x, y / 3 + x, (32,), steps=300), x, y / 3 + x, method=method
    )
    far = np.linspace(5, 7, 100, dtype="float32")[:, None]
    target = np.asarray(model(far)) - 3
    update(model, far, target)
    assert metrics.Coverage()(target, model(far)) > 0.9


def test_only_the_ratios_of_the_weights_count_in_update_too():
    (x, y), (new_x, new_y) = support.table(), support.table(20, seed=1)
    model, novelties = support.compiled(), []
    for old, new in [(None, None), (1e-3, None), (1e3, 1e3)]:
        calibrate(model, x, y, sample_weight=old and np.full(200, old))
        update(model, new_x, new_y, sample_weight=new and np.full(20, new))
        novelties.append(model(new_x).novelty())
    np.testing.assert_allclose(novelties[1:], 2 * novelties[:1], rtol=3e-3)


def test_a_weight_of_two_is_like_the_row_twice_for_new_inputs():
    model, parts = support.compiled(), [support.table(100, seed=seed) for seed in (0, 1)]
    counts, new = np.random.default_rng(0).integers(1, 4, 100), support.table(seed=2)[0]
    calibrate(model, *parts[0], sample_weight=counts, validation_data=(*parts[1], counts))
    weighted = support.sd(model, new)
    training, validation = ([np.repeat(a, counts, 0) for a in part] for part in parts)
    calibrate(model, *training, validation_data=validation)
    assert np.median(support.sd(model, new) / weighted) == pytest.approx(1, abs=0.05)
    calibrate(model, *parts[0], validation_data=parts[1])
    assert not np.allclose(support.sd(model, new), weighted, rtol=3e-2)
