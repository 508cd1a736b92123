"""A head in PyTorch's loops and loaders, and on PyTorch's own modules."""

import keras
import numpy as np
import pytest
from keras import layers

import keras_nnip
from keras_nnip import UncertaintyCallback, attach, calibrate, losses, metrics, predict
from tests import support
from tests.support import POINTS, array, head, mlp

if support.BACKEND != "torch":
    pytest.skip("for torch", allow_module_level=True)

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

X, Y = support.table()
TARGET = torch.tensor(Y)


class OwnLoader(DataLoader):
    pass


def _loader(**arguments):
    return DataLoader(TensorDataset(torch.tensor(X), TARGET), 32, **arguments)


def _pair():
    plain, model = mlp(layers.Dense(1)), mlp(layers.Dense(1), head())
    for ours, theirs in zip(model.trainable_weights, plain.trainable_weights, strict=True):
        ours.assign(theirs)
    return plain, model


def _assert_trained_alike(*pair):
    np.testing.assert_equal(*([w.numpy() for w in model.trainable_weights] for model in pair))


@pytest.mark.parametrize(
    "loss",
    [
        lambda model: nn.MSELoss()(model(X), TARGET[:, None]),
        lambda model: nn.functional.l1_loss(model(X).squeeze(1), TARGET),
        lambda model: ((TARGET[5:] - model(X)[5:, 0]) ** 2).mean(),
        lambda model: (model(X)[TARGET > 0][:, -1] - 1).abs().mean(),
        lambda model: torch.cat([model(X), model(-X)]).square().mean(),
        lambda model: keras.losses.MeanSquaredError()(TARGET, model(X, training=True)),
    ],
)
def test_a_loop_of_your_own_trains_alike(loss):
    pair = _pair()
    for model in pair:
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        for _ in range(3):
            optimizer.zero_grad()
            loss(model).backward()
            optimizer.step()
    _assert_trained_alike(*pair)


@pytest.mark.parametrize(
    "use",
    [
        lambda dist: keras.losses.MeanSquaredError()(Y, dist),
        lambda dist: keras.losses.mean_absolute_error(Y, dist[:, 0]),
        keras.ops.tanh,
        lambda dist: layers.Dense(1)(dist),
    ],
)
def test_a_use_that_would_drop_the_gradient_raises(use):
    model = mlp(head())
    with pytest.raises(RuntimeError, match=r"no gradient.*training=True"):
        use(model(X))
    with torch.no_grad():
        assert torch.isfinite(use(model(X))).all()


def test_our_loss_and_keras_metrics_take_the_normal():
    model = support.calibrated_copy()
    dist, bias = model(X), model.trainable_weights[-1].value
    slope = np.mean((dist.mean() - Y[:, None]) / dist.variance())
    (found,) = torch.autograd.grad(losses.GaussianNLL()(Y, dist), bias)
    assert float(found) == pytest.approx(slope, rel=1e-4)
    error = keras.metrics.MeanAbsoluteError()(Y[:, None], dist)
    assert float(error) == pytest.approx(np.mean(np.abs(dist.mean() - Y[:, None])), rel=1e-5)


@pytest.mark.parametrize(
    "transform",
    [
        lambda model: torch.compile(model, backend="eager"),
        lambda model: torch.func.grad(lambda x: model(x).sum()),
    ],
)
def test_inside_a_transformation_the_output_is_plain(transform):
    found = [transform(model)(torch.tensor(X)) for model in _pair()]
    assert type(found[1]) is torch.Tensor
    np.testing.assert_array_equal(*map(array, found))


def test_evaluate_under_torch_compile(monkeypatch):
    whole = torch.compile
    # The default compiler would need a C++ one, and a minute.
    monkeypatch.setattr(torch, "compile", lambda step: whole(step, backend="eager"))
    model = mlp(head())
    model.compile("sgd", losses.GaussianNLL(), metrics=[metrics.NLL()], jit_compile=True)
    model.fit(X, Y, 200, verbose=0, callbacks=[UncertaintyCallback()])
    expected = -np.mean(model(X).log_prob(Y))
    assert model.evaluate(X, Y, 200, verbose=0) == pytest.approx(2 * [expected], rel=1e-3)


@pytest.mark.parametrize("seeded", [False, True])
def test_a_loader_is_data_and_calibration_leaves_its_order_alone(seeded):
    pair = _pair()
    for model, callbacks in zip(pair, ([], [UncertaintyCallback(every=1)]), strict=True):
        torch.manual_seed(0)
        model.compile("adam", "mse")
        loader = _loader(shuffle=True, generator=torch.Generator() if seeded else None)
        model.fit(loader, epochs=2, shuffle=False, verbose=0, callbacks=callbacks)
    _assert_trained_alike(*pair)
    sd = predict(model, _loader()).stddev()
    assert keras_nnip.audit(model, _loader()).rows == keras_nnip.report(model).rows == 200
    held_out = TensorDataset(*map(torch.tensor, support.table(seed=1)))
    keras_nnip.conformalize(model, OwnLoader(held_out, 32))
    assert keras_nnip.report(model).guarantee == "conformal"
    calibrate(model, X, Y)
    np.testing.assert_allclose(sd, support.sd(model, X), 5e-3)


def test_a_state_dict_holds_the_calibration():
    model, other = support.calibrated_copy(), support.compiled()
    names = dict(zip(model.state_dict(), other.state_dict(), strict=True))
    other.load_state_dict({names[name]: value for name, value in model.state_dict().items()})
    np.testing.assert_array_equal(support.sd(other, X), support.sd(model, X))


def _wrapped():
    module = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.2))
    inner = keras.Sequential(
        [
            keras.Input((3,)),
            layers.TorchModuleWrapper(module, output_shape=(None, 8)),
            layers.Dense(1),
        ]
    )
    plain = keras.Sequential([keras.Input((3,)), inner])
    plain.compile("adam", "mse")
    plain.fit(X, Y, verbose=0)
    return module, plain


def test_a_wrapped_module_attaches_calibrates_and_saves_unchanged(tmp_path):
    _, plain = _wrapped()
    before = array(plain(X, training=False))
    model = attach(plain, num_points=POINTS)
    calibrate(model, X, Y)
    np.testing.assert_array_equal(model(X, training=False).mean(), before)
    assert np.mean(predict(model, X + 20).p_value()) < 0.1
    assert keras_nnip.explain(model, np.float32([[0, 9, 0]])).argmax() == 1
    model.save(tmp_path / "m.keras")
    loaded = keras.saving.load_model(tmp_path / "m.keras", safe_mode=False)
    np.testing.assert_array_equal(predict(loaded, X).stddev(), predict(model, X).stddev())
    with pytest.raises(ValueError, match=r"TorchModuleWrapper.*only on this backend"):
        keras_nnip.export(model, tmp_path / "served")


def test_a_module_in_training_mode_raises_and_its_statistics_count_as_weights():
    model = attach(_wrapped()[1], num_points=POINTS)
    calibrate(model, X, Y)
    with pytest.raises(RuntimeError, match="as in training"):
        model(X).stddev()
    with pytest.raises(RuntimeError, match="stale"):
        predict(model, X)


def test_finding_a_layers_shape_leaves_its_modules_statistics_alone():
    class Backbone(keras.Layer):
        def __init__(self):
            super().__init__()
            self.module = torch.nn.BatchNorm1d(3)

        def call(self, inputs, training=False):
            return self.module(inputs, training=training)

    backbone = Backbone()
    plain = keras.Sequential([keras.Input((3,)), backbone, layers.Dense(8), layers.Dense(1)])
    before = [buffer.clone() for buffer in backbone.module.module.buffers()]
    calibrate(attach(plain, num_points=POINTS), X, Y)
    assert all(map(torch.equal, before, backbone.module.module.buffers()))


def test_replaced_parameters_are_stale_until_the_next_calibration():
    module, plain = _wrapped()
    model = attach(plain, num_points=POINTS)
    calibrate(model, X, Y)
    for _ in range(2):
        module[0] = nn.Linear(3, 8)
        with pytest.raises(RuntimeError, match="stale"):
            predict(model, X)
        calibrate(model, X, Y)
        support.assert_usable(predict(model, X))


class _Drops(nn.Module):
    def forward(self, x):
        return nn.functional.dropout(x, 0.5, self.training)


class _Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.body, self.last = _Drops(), head(hidden=layers.Dense(8, "relu"))

    def call(self, x, training=None):
        return self.last(self.body(x, training=training))


def test_any_module_that_reads_its_mode_raises_in_a_subclassed_model_too():
    model = _Subclassed()
    model.compile(loss="mse")
    calibrate(model, X, Y)
    with pytest.raises(RuntimeError, match="as in training"):
        model(X).stddev()


def test_explain_works_in_inference_mode():
    model = attach(_wrapped()[1], num_points=POINTS)
    calibrate(model, X, Y)
    expected = keras_nnip.explain(model, X[:3] + 5)
    with torch.inference_mode():
        np.testing.assert_allclose(keras_nnip.explain(model, X[:3] + 5), expected)
