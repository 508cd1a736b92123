"""Writes the network, the head's prediction and its sums as StableHLO, in one `.npz` file."""

from collections.abc import Callable
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import keras_nnip
from benchmarks.speed import workloads
from keras_nnip._core.arithmetic import Arithmetic
from keras_nnip._core.rows import Query, Rows
from keras_nnip._gp.sparse import Sums
from keras_nnip._inference.prediction import compute
from keras_nnip._inference.steps import statistics_of
from keras_nnip._layer.state import LazyBlocks, State

ROWS = 4096
Program = Callable[..., list[tf.Tensor]]


def _network(weights: list[np.ndarray]) -> Program:
    """The speed benchmark's MLP, with constant weights: its output, and its last hidden layer."""

    def network(x: tf.Tensor) -> list[tf.Tensor]:
        *hidden, (kernel, bias) = zip(weights[::2], weights[1::2], strict=True)
        for layer_kernel, layer_bias in hidden:
            x = tf.nn.relu(x @ tf.cast(layer_kernel, x.dtype) + tf.cast(layer_bias, x.dtype))
        return [x @ tf.cast(kernel, x.dtype) + tf.cast(bias, x.dtype), x]

    return network


def _prediction(state: State, arithmetic: Arithmetic, part: str) -> Program:
    """The Normal's sd, or the scale and the centre of `predictive()`."""
    setup, vectors = state.setup, state.now().vectors

    def prediction(*rows: tf.Tensor) -> list[tf.Tensor]:
        given = setup, LazyBlocks(setup, vectors, arithmetic.dtype), arithmetic, Query(*rows)
        found = compute("predictive", *given, compute("gp", *given, {}))
        if part == "sd":
            return [tf.sqrt(found["epistemic"] + found["noise"])]
        return [found["scale"], found["loc"]]

    return prediction


def _statistics(state: State) -> Program:
    setup, vectors = state.setup, state.now().vectors

    def statistics(*rows: tf.Tensor) -> list[tf.Tensor]:
        features = LazyBlocks(setup, vectors)["process"].features
        weight, key = tf.ones_like(rows[-1]), tf.zeros(ROWS, tf.int64)
        found = statistics_of(setup, features, Rows(*rows, weight, key))
        return [found.gram, found.cross]

    return statistics


def _smoother_sums(state: State) -> Program:
    setup, vectors = state.setup, state.now().vectors
    basis = state.blocks()["predictive"].smoother.in_use(many_rows=True)

    def sums(x: tf.Tensor, units: tf.Tensor, mean: tf.Tensor, y: tf.Tensor) -> list[tf.Tensor]:
        # As constants, since the program would take captured tensors as more inputs.
        own = tf.nest.map_structure(
            lambda v: tf.constant(v.numpy()) if tf.is_tensor(v) else v, basis
        )
        x, y = tf.cast(x, tf.float64), tf.cast(y, tf.float64)
        design = own.design(LazyBlocks(setup, vectors)["process"].features.embed(x))
        return list(own.gp.finished(Sums.of(design, y, tf.ones_like(y)))[:2])

    return sums


def main(file: Path) -> None:
    keras.utils.set_random_seed(0)
    plain, training = workloads.mlp(), workloads.table(5000)
    plain.fit(*training, epochs=10, verbose=0)
    model = keras_nnip.attach(plain)
    keras_nnip.calibrate(model, *training)
    state, network = model.layers[-1]._state, _network(plain.get_weights())
    x, y = workloads.table(ROWS, seed=1)
    # The head is given this machine's units and outputs, so that its error is all its own.
    mean, units = map(np.asarray, network(tf.constant(x)))
    inputs = {"x": x, "units": units, "mean": mean, "y": y}

    # For each: the program, the one that gives its answers, and how many of the inputs they take.
    programs = {"Network, float32": (network, network, 1)}
    for part in ("sd", "predictive()"):
        exact = _prediction(state, Arithmetic.FLOAT64, part)
        for name, arithmetic in {
            "float32 with split products": Arithmetic.SPLIT,
            "float32 without them": Arithmetic.FLOAT32,
            "float64": Arithmetic.FLOAT64,
        }.items():
            programs[f"{part}, {name}"] = _prediction(state, arithmetic, part), exact, 3
    for name, program in (("variance", _statistics(state)), ("means", _smoother_sums(state))):
        programs[f"Sums for the {name}, float64"] = program, program, 4

    arrays = {f"input/{place}": value for place, value in enumerate(inputs.values())}
    for name, (program, exact, count) in programs.items():
        given = [tf.constant(value) for value in inputs.values()][:count]
        compiled = tf.function(program, jit_compile=True, autograph=False)
        text = compiled.experimental_get_compiler_ir(*given)(stage="stablehlo")
        arrays[f"{name}/program"], arrays[f"{name}/inputs"] = np.bytes_(text.encode()), count
        answers = exact(*(tf.cast(value, tf.float64) for value in given))
        arrays[f"{name}/answer"] = answers[0].numpy()
    with file.open("wb") as stream:
        np.savez_compressed(stream, **arrays)
    print(f"Wrote {len(programs)} programs to {file}: {file.stat().st_size / 1e6:.1f} MB.")
