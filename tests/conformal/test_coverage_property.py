"""A guarantee holds for the user's own targets, whatever their dtype, size, bounds and ties.

Each seed draws a problem, and takes its head through a file or an export. Coverage is counted on
the held-out rows, where the theorem makes it exact, and on new ones.
"""

import pickle
from typing import NamedTuple

import keras
import numpy as np
import onnxruntime
import pytest
import tensorflow as tf
from keras import layers
from scipy import stats

from keras_nnip import attach, audit, calibrate, conformalize, export, predict
from tests.conformal.test_guarantees import inside, rank

pytestmark = pytest.mark.filterwarnings("ignore::keras_nnip.UncertaintyWarning")


class Problem(NamedTuple):
    network_dtype: str
    target_dtype: str
    offset: float
    scale: float
    bounds: tuple
    ties: str
    labels: np.ndarray
    rows: int
    outputs: int
    level: float

    @classmethod
    def draw(cls, rng, dtypes=("float32", "float32", "float64")):
        def one_of(*options):
            return options[rng.integers(len(options))]

        offset, scale = one_of(0, 0.1, -3e4, 1.7e9), 10 ** rng.uniform(-3, 3)
        ends = offset - 0.4 * scale, offset + 0.7 * scale
        bounds = one_of((None, None), (ends[0], None), ends, ends)
        labels = one_of([0], ["é", "b"], [1e19, 2e19, -3e30], [2**63 + 1, 2**63 + 2, 5])
        return cls(
            one_of(*dtypes),
            one_of("float32", "float64", "float64"),
            offset,
            scale,
            bounds if np.float32(ends[0]) < np.float32(ends[1]) else (None, None),
            one_of("none", "targets", "rows"),
            np.array(labels, object),
            one_of(60, 199, 700),
            one_of(1, 3),
            one_of(0.5, 0.8, 0.9),
        )

    def network(self):
        shapes = (4, "tanh"), (self.outputs, None)
        body = [layers.Dense(*each, dtype=self.network_dtype) for each in shapes]
        units = layers.Rescaling(self.scale, self.offset, dtype=self.network_dtype)
        return keras.Sequential([keras.Input((2,), dtype=self.network_dtype), *body, units])

    def rows_from(self, rng, count):
        x, noise = rng.normal(size=(count, 2)), rng.normal(size=(count, self.outputs))
        x, noise = (x.round(), noise.round()) if self.ties == "rows" else (x, noise)
        y = np.sin(x[:, :1]) + 0.3 * noise
        y = self.offset + self.scale * (y.round(1) if self.ties == "targets" else y)
        y = y if self.bounds == (None, None) else np.clip(y, *self.bounds)
        groups = self.labels[np.arange(count) % len(self.labels)]
        return x.astype("float32"), y.astype(self.target_dtype), groups


def _guaranteed(problem, rng):
    bounds = None if problem.bounds == (None, None) else problem.bounds
    model = attach(problem.network(), bounds=bounds, num_points=8)
    calibrate(model, *problem.rows_from(rng, 150)[:2])
    x, y, groups = problem.rows_from(rng, problem.rows)
    conformalize(model, x, y, groups=groups)
    return model, (x, y, groups)


def _assert_covers(level, held_out, new, tipped=0):
    """Each is booleans `[rows, outputs]`. New rows may fall short by the theorem's own spread."""
    k, n = rank(level, len(held_out)), len(held_out)
    assert np.all(held_out.sum(0) >= k - tipped)
    assert np.all(new.sum(0) >= stats.betabinom(len(new), k, n + 1 - k).ppf(1e-4))


def _restored(model, problem, way, folder):
    if way == "pickle":
        return pickle.loads(pickle.dumps(model))
    if way == "keras":
        model.save(folder / "m.keras")
        return keras.saving.load_model(folder / "m.keras")
    model.save_weights(folder / "m.weights.h5")
    other = attach(problem.network())
    other.load_weights(folder / "m.weights.h5")
    return other


@pytest.mark.parametrize(
    "seed", [pytest.param(s, marks=[pytest.mark.slow] * (s >= 4)) for s in range(24)]
)
def test_coverage_after_a_save(seed, tmp_path, untraced):
    rng = np.random.default_rng(seed)
    problem = Problem.draw(rng)
    (model, held_out), level = _guaranteed(problem, rng), problem.level
    model = _restored(model, problem, ["keras", "weights", "pickle"][seed % 3], tmp_path)
    found = []
    for x, y, groups in (held_out, problem.rows_from(rng, 1500)):
        dist = model(x)
        grouped = inside(y, dist.interval(level, groups=groups))
        found += [
            [
                *(inside(y, dist.interval(level, side=s)) for s in ("both", "upper", "lower")),
                inside(y, dist.interval(level, simultaneous=True)).all(1),
                inside(y.sum(1), dist.total().interval(level)),
                *(grouped[groups == label] for label in problem.labels),
            ]
        ]
    for pair in zip(*found, strict=True):
        _assert_covers(level, *pair)
    assert audit(model, x, y, level=level).coverage == pytest.approx(found[1][0].mean(), abs=2e-3)


def _served(model, kind, path, level):
    export(model, path, kind, levels=[level])
    if kind == "onnx":
        session = onnxruntime.InferenceSession(path)
        names = [each.name for each in session.get_outputs()]
        name = session.get_inputs()[0].name
        return lambda x: dict(zip(names, session.run(None, {name: x}), strict=True))
    if kind == "litert":
        runner = tf.lite.Interpreter(path).get_signature_runner()
        return lambda x: runner(**dict.fromkeys(runner.get_input_details(), x))
    loaded = tf.saved_model.load(path)
    return lambda x: loaded.serve(x)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(100, 106))
def test_coverage_after_an_export(seed, tmp_path):
    rng, kind = np.random.default_rng(seed), ["tf_saved_model", "onnx", "litert"][seed % 3]
    problem = Problem.draw(rng, ["float32"])
    (model, held_out), level = _guaranteed(problem, rng), problem.level
    serve, found = _served(model, kind, str(tmp_path / "served"), level), []
    for x, y, _ in (held_out, problem.rows_from(rng, 1500)):
        found += [inside(y, [serve(x)[f"{end}_{100 * level:g}"] for end in ("lower", "upper")])]
    # LiteRT's rounding can tip the very row that set the threshold.
    _assert_covers(level, *found, tipped=int(kind == "litert"))
    assert abs(found[1].mean() - inside(y, predict(model, x).interval(level)).mean()) < 0.03
