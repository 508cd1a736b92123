"""Heads that fill every block, each archived with every answer that its release gave.

An archive holds a model as `.keras`, `.weights.h5` and a pickle, its rows, and its answers.
`write` adds the archives of a new format. Run it on the oldest supported Keras.
"""

import contextlib
import dataclasses
import json
import pickle
import tarfile
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import keras
import numpy as np
from keras import layers

import keras_nnip as nnip
from keras_nnip._format.packing import saved_entries
from keras_nnip._format.released import FORMAT_VERSION
from keras_nnip._screening import contradiction
from keras_nnip.sklearn import Regressor
from tests.released import FOLDER

TRAINING, VALIDATION, HELD_OUT, NEW = (
    slice(*ends) for ends in [(0, 250), (250, 350), (350, 550), (550, 610)]
)
# Answers that move in steps, so that another processor's rounding may change one row's.
STEPPED = ("p_value", "set", "accept", "select", "count")


def _network(*last, columns=3):
    return keras.Sequential([keras.Input((columns,)), layers.Dense(6, "relu"), *last])


def _with_ids():
    numbers, ids = keras.Input((3,), name="numbers"), keras.Input((1,), dtype="int32", name="id")
    joined = layers.Concatenate()([numbers, layers.Flatten()(layers.Embedding(12, 2)(ids))])
    return keras.Model([numbers, ids], layers.Dense(1)(layers.Dense(6, "relu")(joined)))


def _with_exposure(*last):
    """The last column gives it."""
    x = keras.Input((3,))
    return keras.Model(x, _network(*last, columns=2)(x[:, :2]) * keras.ops.exp(x[:, 2:] / 2))


def _with_logit_offset():
    x = keras.Input((3,))
    own = layers.Dense(1)(layers.Dense(8, "relu")(x[:, :2]))
    return keras.Model(x, layers.Activation("sigmoid")(own + x[:, 2:]))


def _ensemble():
    x = keras.Input((3,))
    members = [layers.Dense(3, "softmax")(layers.Dense(6, "relu")(x)) for _ in range(2)]
    return keras.Model(x, layers.Average()(members))


def _skewed(x, rng):
    return np.sin(x[:, :1]) + np.exp(x[:, 1:2] / 2) * rng.gamma(2, size=(len(x), 1)) / 6


def _correlated(x, rng):
    return x[:, :3] / 2 + 0.3 * rng.normal(size=(len(x), 1)) + 0.2 * rng.normal(size=(len(x), 3))


def _clustered(x, rng):
    return x[np.arange(len(x)) % 20] + x / 32


def _with_one_hot(x, rng):
    """Only some of the new rows have the last category."""
    kinds = np.where(np.arange(len(x)) < NEW.start, 2, 3)
    return np.c_[x[:, :2], np.eye(3)[rng.integers(kinds)]]


def _by_cluster(x, rng):
    return x[:, :1] + rng.normal(size=(20, 1))[np.arange(len(x)) % 20] + _skewed(0 * x, rng) / 2


def _flips(x, rng):
    return (3 * x[:, :3] > rng.logistic(size=(len(x), 3))).astype(float)


def _classes(x, rng):
    return np.argmax(3 * x[:, :3] + rng.gumbel(size=(len(x), 3)), 1)


class Case(NamedTuple):
    network: Callable
    loss: str | keras.Loss
    targets: Callable
    steps: tuple[str, ...]  # what follows `calibrate`
    head: dict | None = None
    inputs: Callable = lambda x, rng: x
    since: int = 2  # the first format whose archives have it
    tolerance: float = 1e-3  # Where rows are alike, sums cancel, and processors differ by more.

    def build(self, network=None):
        return nnip.attach(network or self.network(), num_points=8, **self.head or {})


CASES = {
    "counts": Case(
        lambda: _network(layers.Dense(1, "exponential")),
        "poisson",
        lambda x, rng: rng.poisson(np.exp(1 + x[:, :1] / 2)),
        ("conformalize",),
        {"likelihood": "poisson"},
    ),
    "bounds": Case(
        lambda: _network(layers.Dense(3)),
        "mse",
        lambda x, rng: np.clip(_correlated(x, rng), 0, [np.inf, 1, np.inf]),
        ("conformalize",),
        {"bounds": (0, [None, 1, None])},
    ),
    "tracked": Case(
        lambda: _network(layers.Dense(3)), "mse", _correlated, ("conformalize", "track")
    ),
    "updated": Case(_with_ids, "mse", _skewed, ("update",)),
    "bernoulli": Case(
        lambda: _network(layers.Dense(1, "sigmoid")),
        "binary_crossentropy",
        lambda x, rng: _flips(x, rng)[:, :1],
        ("conformalize",),
    ),
    "classes": Case(
        lambda: _network(layers.Dense(3, "softmax")),
        "sparse_categorical_crossentropy",
        _classes,
        ("update", "conformalize"),
    ),
    "labels": Case(lambda: _network(layers.Dense(3, "sigmoid")), "binary_crossentropy", _flips, ()),
    "wide": Case(lambda: _network(layers.Dense(1), columns=520), "mse", _skewed, ()),
    "repeats_and_edges": Case(
        lambda: _network(layers.Dense(1)),
        "mse",
        lambda x, rng: np.clip(_skewed(x, rng).round(1), -0.3, 1.2),
        (),
        inputs=lambda x, rng: x.round(),
        since=3,
        tolerance=1e-2,
    ),
    "label_sets": Case(
        lambda: _network(layers.Dense(3, "sigmoid")),
        "binary_crossentropy",
        _flips,
        ("conformalize",),
        since=3,
    ),
    "tracked_groups": Case(
        lambda: _network(layers.Dense(3), layers.Rescaling(1.5, 0.1)),
        "mse",
        _correlated,
        ("track by group",),
        since=3,
    ),
    "clusters": Case(
        lambda: _network(layers.Dense(1)),
        "mse",
        _by_cluster,
        (),
        inputs=_clustered,
        since=3,
        tolerance=1e-2,
    ),
    "exposure": Case(
        lambda: _with_exposure(layers.Dense(1, "exponential")),
        "poisson",
        lambda x, rng: rng.poisson(np.exp(1 + x[:, :1] / 2 + x[:, 2:] / 2)),
        ("conformalize",),
        {"likelihood": "poisson"},
        since=3,
    ),
    "columns": Case(
        lambda: _with_exposure(layers.Dense(2)),
        "mse",
        lambda x, rng: np.exp(x[:, 2:] / 2) * (x[:, :1] + np.exp(x[:, :1]) * _skewed(0 * x, rng)),
        (),
        {"columns": 1},
        since=3,
    ),
    "ensemble": Case(_ensemble, "sparse_categorical_crossentropy", _classes, (), since=3),
    "logit_offset": Case(
        _with_logit_offset,
        "binary_crossentropy",
        lambda x, rng: x[:, :1] + x[:, 2:] > rng.logistic(size=(len(x), 1)),
        ("conformalize",),
        since=4,
    ),
    "new_level": Case(
        lambda: _network(layers.Dense(1)),
        "mse",
        lambda x, rng: _skewed(x, rng) + (np.arange(len(x))[:, None] >= VALIDATION.start),
        (),
        since=4,
    ),
    "one_hot_and_jumps": Case(
        lambda: _network(layers.Dense(1), columns=5),
        "mae",
        lambda x, rng: _skewed(x, rng) + x[:, 2:3] + 300 * (rng.random((len(x), 1)) < 0.04),
        (),
        inputs=_with_one_hot,
        since=4,
    ),
    "missing_and_weighted": Case(
        lambda: _network(layers.Dense(3)),
        nnip.losses.GaussianNLL(),
        lambda x, rng: np.where(
            (x[:, :1] > 0.5) & [True, False, False], np.nan, _correlated(x, rng)
        ),
        ("weigh",),
        since=4,
    ),
}


class Data(NamedTuple):
    x: np.ndarray
    y: np.ndarray
    ids: np.ndarray  # the new rows have one that no others had

    @classmethod
    def draw(cls, case, model):
        rng = np.random.default_rng(0)
        # On a grid, which keeps the archive of a wide table small.
        x = (rng.normal(size=(NEW.stop, model.inputs[0].shape[1])) * 16).round() / 16
        x = case.inputs(x, rng)
        ids = np.r_[rng.integers(9, size=NEW.start), rng.integers(10, size=NEW.stop - NEW.start)]
        return cls(x.astype("float32"), case.targets(x, rng).astype("float32"), ids)

    def rows(self, model, part, shift=0.0):
        x = self.x[part] + np.float32(shift)
        return [x, self.ids[part, None]] if len(model.inputs) > 1 else x, self.y[part]

    def groups(self, part):
        """Strings for several outputs and large integers for one, since their keys differ."""
        labels = self.ids[part] % 2
        return np.array(["north", "süd"])[labels] if self.y[0].size > 1 else 2**60 * labels - 7


def _unless_refused(method, *args, **kwargs):
    """NaN where the head has no groups or classes to give the level in."""
    try:
        return method(*args, **kwargs)
    except ValueError as error:
        assert "has no groups" in str(error) or "`by_class` needs" in str(error)
        return np.nan


def _regression_answers(dist, y, groups):
    predictive, total, y = dist.predictive(), dist.total(), np.nan_to_num(y)
    kind = "count" if type(predictive).__name__ == "WarpedCount" else "real"
    found = {
        "predictive mean": predictive.mean(),
        "predictive sd": predictive.stddev(),
        "predictive log_prob": predictive.log_prob(y),
        "predictive cdf": predictive.cdf(y),
        "covariance": dist.multivariate().covariance(),
        "total sd": total.stddev(),
        "weighted total": dist.total(1 + np.arange(dist.shape[-1])).interval(0.8),
    }
    for side in ("both", "upper", "lower"):
        for name, by in {"": None, " by group": groups}.items():
            ask = partial(_unless_refused, side=side, groups=by)
            found[f"{kind} interval, {side}{name}"] = ask(dist.interval, 0.9)
            found[f"{kind} band, {side}{name}"] = ask(dist.interval, 0.8, simultaneous=True)
            found[f"total, {side}{name}"] = ask(total.interval, 0.8)
    return found


def _classifier_answers(dist, groups, guaranteed, multi_label):
    found = {"probs": dist.probs(), "predictive logits": dist.predictive().logits}
    found["set"] = dist.prediction_set(0.8)
    found["set by group"] = _unless_refused(dist.prediction_set, 0.9, groups=groups)
    found["set by class"] = _unless_refused(dist.prediction_set, 0.9, by_class=True)
    # Older files hold too little for these.
    with contextlib.suppress(RuntimeError):
        found["probability interval"] = np.hstack(dist.probability_interval(0.9))
    with contextlib.suppress(RuntimeError):
        found["select"] = dist.select(0.7)
    return found | ({"accept": dist.accept(0.15)} if guaranteed and not multi_label else {})


def _of_the_distribution(name, model, data):
    """On ordinary rows, and on rows that lie ever further away."""
    x, y = data.rows(model, NEW, np.r_[np.zeros(30), np.geomspace(0.3, 8, 30)][:, None])
    dist, groups = model(x), data.groups(NEW)
    methods = ("mean", "stddev", "noise_variance", "novelty", "p_value")
    found = {method: getattr(dist, method)() for method in methods}
    if "entropy" not in str(CASES[name].loss):
        return found | _regression_answers(dist, y, groups)
    guaranteed = nnip.report(model).guarantee == "conformal"
    return found | _classifier_answers(dist, groups, guaranteed, "label" in name)


def _numbers(record):
    fields = dataclasses.asdict(record).items()
    return {name: value for name, value in fields if isinstance(value, float | int)}


def _sees_repeats(model, x, y):
    try:
        return nnip.conformalize(model, x, y).conformal_rows < len(y)
    except ValueError as error:
        return "has seen" in str(error)


def answers(name, model, data):
    """All that the model says as it was saved, and after each further step. It changes it."""
    (x, y), summary = data.rows(model, NEW), nnip.report(model)
    moved = data.rows(model, NEW, np.eye(data.x.shape[1])[1] * 2)[0]
    audits = nnip.audit(model, x, y, by=data.groups(NEW)), nnip.audit(model, moved)
    found = {
        "saved": _of_the_distribution(name, model, data),
        "report": _numbers(summary) | {"tracked": summary.guarantee == "tracked"},
        "audit": {
            "log p": np.log([each.drift_p_value + 1e-300 for each in audits]),
            "columns moved": [len(each.columns) for each in audits],
            "segments": np.array(list(audits[0].segments.values()), float),
        },
        "whole rows": {
            "explain": np.hstack(keras.tree.flatten(nnip.explain(model, moved)))[:10, :5],
            "joint": nnip.joint(model, data.rows(model, slice(4), 1)[0], noise=True).covariance(),
        },
    }
    if "entropy" not in str(CASES[name].loss):
        nnip.track(model, x, y)
        found["after track"] = {"count or real": model(x).interval(0.9)}
    # Only the saved hashes can tell that these are training rows.
    found["conformalize"] = {"sees repeats": _sees_repeats(model, *data.rows(model, TRAINING))}
    nnip.conformalize(model, *data.rows(model, HELD_OUT))  # which ends the tracking
    # These targets belong to the rows before their shift, which some heads would now notice.
    with mock.patch.object(contradiction, "require_agreement"):
        nnip.update(model, *data.rows(model, NEW, 3))
    found["after update"] = _of_the_distribution(name, model, data)
    return {
        f"{stage}: {key}": np.asarray(value, float)
        for stage, values in found.items()
        for key, value in values.items()
        if not key.startswith("_")
    }


def small_network(X, y):
    network = _network(layers.Dense(1))
    network.compile(keras.optimizers.Adam(0.03), "mse")
    return network


def default_shapes():
    """The name and shape of every array, in heads of each kind that have no `num_points`."""
    networks = {
        "regression": (_network(layers.Dense(1)), {}),
        "ids": (_with_ids(), {}),
        "400 outputs": (_network(layers.Dense(400)), {"likelihood": "gaussian"}),
        "600 inputs": (_network(layers.Dense(1), columns=600), {}),
        "512 classes": (_network(layers.Dense(512, "softmax")), {}),
        "513 classes": (_network(layers.Dense(513, "softmax")), {}),
        "pixels": (keras.Sequential([keras.Input((4, 4, 2)), layers.Conv2D(3, 1)]), {}),
        "steps": (keras.Sequential([keras.Input((4, 2)), layers.Dense(3)]), {}),
        "spectral": (_network(layers.Dense(1)), {"method": "units"}),
        "nodes": (_network(layers.Dense(5, "tanh"), layers.Dense(1)), {"method": "weights"}),
    }
    found = {}
    for name, (network, arguments) in networks.items():
        setups = nnip.attach(network, **arguments).layers[-1]._state.setups
        for kind, setup in setups.items():
            shapes = {array: list(entry.shape) for array, entry in saved_entries(setup).items()}
            found[f"{name}, {kind}"] = shapes
    return found


def _calibrated(case):
    keras.utils.set_random_seed(0)
    network = case.network()
    data = Data.draw(case, network)
    network.compile(keras.optimizers.Adam(0.02), case.loss)
    network.fit(*data.rows(network, TRAINING), epochs=8, verbose=0)
    model = case.build(network)
    nnip.calibrate(model, *data.rows(model, TRAINING), validation_data=data.rows(model, VALIDATION))
    if "update" in case.steps:
        nnip.update(model, *data.rows(model, slice(40), 4))
    if "conformalize" in case.steps:
        nnip.conformalize(model, *data.rows(model, HELD_OUT), groups=data.groups(HELD_OUT))
    if "weigh" in case.steps:
        weights = 1 + (data.x[HELD_OUT, 1] > 0)
        nnip.conformalize(model, *data.rows(model, HELD_OUT), weights=weights)
    if "track" in case.steps:
        nnip.track(model, *data.rows(model, VALIDATION, 0.3))
    if "track by group" in case.steps:
        nnip.track(model, *data.rows(model, VALIDATION, 0.3), groups=data.groups(VALIDATION))
    return model, data


def _write_case(name, folder):
    model, data = _calibrated(CASES[name])
    model.save(folder / "model.keras")
    model.save_weights(folder / "model.weights.h5")
    (folder / "model.pickle").write_bytes(pickle.dumps(model))
    np.savez(folder / "data", **data._asdict())
    np.savez(folder / "answers", **answers(name, model, data))


def _write_censored(_, folder):
    """It has too few answers for a `Case`."""
    keras.utils.set_random_seed(0)
    x, y, _ = Data.draw(CASES["updated"], _network())
    y, model = (
        np.c_[np.minimum(y, 1), y < 1],
        nnip.attach(_network(layers.Dense(1)), num_points=8, censored=True),
    )
    nnip.calibrate(model, x[TRAINING], y[TRAINING])
    nnip.conformalize(model, x[HELD_OUT], y[HELD_OUT])
    model.save(folder / "model.keras")
    np.savez(folder / "answers", x=x[NEW], low=model(x[NEW]).interval(side="lower")[0])


def _write_estimator(_, folder):
    keras.utils.set_random_seed(0)
    x, y, _ = Data.draw(CASES["updated"], _network())
    estimator = Regressor(small_network, head_kwargs={"num_points": 8}, random_state=0)
    estimator.fit(x[TRAINING], y[TRAINING, 0]).conformalize(x[HELD_OUT], y[HELD_OUT, 0])
    kept = estimator, nnip.report(estimator.model_)
    (folder / "estimator.pickle").write_bytes(pickle.dumps(kept))
    result = nnip.audit(estimator.model_, x[HELD_OUT] + [2, 0, 0], y[HELD_OUT])
    (folder / "audit.pickle").write_bytes(pickle.dumps(result))
    np.savez(folder / "answers", x=x[NEW], interval=estimator.predict_interval(x[NEW], 0.9))


def write(names=(*CASES, "censored", "estimator")):
    target = FOLDER / f"format_{FORMAT_VERSION}" / "answers"
    target.mkdir(exist_ok=True)
    lines = (f"{json.dumps(kind)}: {json.dumps(found)}" for kind, found in default_shapes().items())
    (target / "default_shapes.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    for name in names:
        with (
            tempfile.TemporaryDirectory() as folder,
            tarfile.open(target / f"{name}.tar.xz", "w:xz") as archive,
        ):
            writers = {"censored": _write_censored, "estimator": _write_estimator}
            writers.get(name, _write_case)(name, Path(folder))
            for path in sorted(Path(folder).iterdir()):
                archive.add(path, path.name)
