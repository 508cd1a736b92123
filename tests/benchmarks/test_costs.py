"""The benchmarks of time, memory and precision."""

import io
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from functools import cache
from types import SimpleNamespace
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_nnip
from benchmarks import backends
from benchmarks.backends import jobs
from benchmarks.speed import cases, workloads
from keras_nnip._layer import choices
from tests.benchmarks.support import (
    MARKS,
    POINTS,
    InThisProcess,
    assert_timed,
    assert_within,
    installed,
)
from tests.support import ROOT

pytestmark = MARKS
# The fixtures replace these.
_FIT, _FUNCTION = keras.Model.fit, tf.function
_SPEED_ROWS = {"training_step": 2, "cnn_prediction": 2, "mlp_prediction": 8}
_SPEED_ROWS |= {"one_row": 2, "streaming": 2, "wide_layer": 2}


@pytest.fixture
def small_workloads(shrink):
    table, mlp, stream = workloads.table, workloads.mlp, workloads.stream

    def cnn():
        body = keras.layers.Conv2D(4, 4, 4, activation="relu"), keras.layers.Flatten()
        last = keras.layers.Dense(8, "relu"), keras.layers.Dense(10, "softmax")
        return keras.Sequential([keras.Input((32, 32, 3)), *body, *last])

    shrink(
        "speed.workloads",
        table=lambda rows, seed=0: table(min(rows, 200), seed),
        stream=lambda rows: stream(2000),
        mlp=lambda *hidden, outputs=1: mlp(outputs=min(outputs, 5)),
        cnn=cnn,
    )


@pytest.mark.parametrize("case", cases.CASES)
def test_speed(shrink, run, small_workloads, normal_only, monkeypatch, case):
    def check_output(command):
        with redirect_stdout(io.StringIO()) as printed:
            exec(command[-1], {})
        return printed.getvalue()

    if case == "training_step":
        monkeypatch.setattr(keras.Model, "fit", _FIT)
    shrink("speed.cases", WIDE_UNITS=16)
    processes = SimpleNamespace(check_output=check_output)
    shrink("speed.__main__", ProcessPoolExecutor=InThisProcess, subprocess=processes)
    (table,) = run("speed", "--cases", case, folders=False)
    *rows, imports = table.index
    assert len(set(rows)) == _SPEED_ROWS.get(case, 1) and "import keras_nnip" in imports
    assert_timed(table)


def test_served(shrink, run, graphs, normal_only, monkeypatch):
    """Only the export that is timed is real, since each takes seconds."""
    real = keras_nnip.export

    def export(model, path, *kind, **options):
        if not kind:
            return real(model, path, **options)
        path.write_bytes(bytes(10_000 * (1 + len(options["levels"]))))

    monkeypatch.setattr(keras_nnip, "export", mock.create_autospec(real, side_effect=export))
    shrink("speed.served", ROUNDS=1)
    times, sizes = run("speed.served", folders=False)
    assert list(times.index) == ["1", "1,024"]
    assert_timed(times)
    assert list(sizes.index) == ["tf_saved_model", "litert", "onnx"]
    assert (sizes == ["0.01", "0.02"]).all(axis=None)


def test_precision(shrink, run, normal_only, monkeypatch):
    with_graphs = mock.patch.object(tf, "function", _FUNCTION)
    monkeypatch.setattr(keras_nnip, "export", with_graphs(keras_nnip.export))
    shrink("speed.precision", SETS=["concrete"])
    (table,) = run("speed.precision")
    assert_within(table.loc["concrete"], 0.98, 1.05)


_NO_LAPLACE = """#!{python}
import json, sys, numpy as np
ones = np.ones((len(np.load(sys.argv[-1])["x_test"]), 1))
peer = dict(mean=(0 * ones).tolist(), variance=ones.tolist(), fit=1, predict=1)
print(json.dumps({{"laplace-torch, last layer": peer}}))
"""


def test_cost(shrink, run, normal_only, tmp_path, monkeypatch):
    peer = tmp_path / "python"
    peer.write_text(_NO_LAPLACE.format(python=sys.executable))
    peer.chmod(0o700)
    monkeypatch.chdir(ROOT)
    shrink("cost.__main__", UCI=["concrete"])
    (table,) = run("cost", "--peer", sys.executable if installed("laplace") else peer)
    assert list(table.index) == ["constant", "ensemble", "keras_nnip", "laplace-torch, last layer"]
    assert_within(table["NLL"], 0.1, 1.6)
    assert_timed(table["ms for 1,024 rows"])


@pytest.fixture
def checkouts(shrink, run, normal_only, monkeypatch):
    """This checkout against itself."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    shrink("checkouts.process", ProcessPoolExecutor=InThisProcess)
    return lambda only: run("checkouts", "--other", ROOT, "--only", only, "--repeats", 1)


def test_checkouts_costs(shrink, checkouts, small_workloads):
    from benchmarks.checkouts import costs, process
    from benchmarks.checkouts.__main__ import COSTS

    # Each kind of job runs once, for both sides, and on one network.
    shrink("checkouts.__main__", COSTS=dict(COSTS).items(), run_in=cache(process.run_in))
    shrink("checkouts.costs", _network=cache(costs._network))
    (table,) = checkouts("costs")
    assert len(table) == 6 and set(table["Ratio"]) == {"1.00"}
    assert_timed(table)
    assert_within(table.filter(like="Share", axis=0), 0.001, 1)


def test_checkouts_scores(shrink, checkouts):
    shrink("regression.data", SETS=["concrete"])
    shrink("deployed.splits", TABLES={"random": ["hotels"]})
    shrink("checkouts.scores", CLASSIFIERS=["clinc-minilm"])
    (table,) = checkouts("scores")
    assert [name.split(",")[0] for name in table.index] == ["CRPS", "CRPS", "NLL", "AUROC"]
    assert_within(table.iloc[:3], 0.999, 1.001)
    assert_within(table.iloc[3], -0.01, 0.01)


def _small_work(backend, job, *arguments):
    """In another process too, which the fixtures do not reach."""
    with (
        mock.patch.multiple(jobs, _ROWS=100, _BATCH=100, _STEPS=3, _STEP_ROUNDS=1),
        mock.patch.object(choices, "_MOST_DEFAULT_POINTS", 3 * (POINTS,)),
        mock.patch.object(keras.Model, "fit", _FIT if job == "training_step" else keras.Model.fit),
    ):
        return backends.work(backend, job, *arguments)


def test_backends(shrink, run, monkeypatch, request):
    others = [name for name in ("jax", "torch") if installed(name)]
    pools = {name: ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) for name in others}
    for pool in pools.values():
        request.addfinalizer(pool.shutdown)
    if not others:
        request.getfixturevalue("normal_only")

    def work(backend, *arguments):
        # A pool's process starts with its first job, and imports Keras to read it.
        monkeypatch.setenv("KERAS_BACKEND", backend)
        return pools.get(backend, InThisProcess()).submit(_small_work, backend, *arguments).result()

    shrink("backends.jobs", _MODELS={})
    shrink("backends.__main__", BACKENDS=["tensorflow", *others], RECALIBRATIONS=1)
    shrink("backends.__main__", ProcessPoolExecutor=InThisProcess)
    monkeypatch.setattr("benchmarks.backends.__main__.work", work)
    gaps, times = run("backends", "--networks", "MLP", folders=False)
    assert list(gaps.index) == ["MLP"] and gaps.shape[1] == 2 + len(others)
    assert_within(gaps, 0, 0.01)
    assert times.shape == (5, 2 + len(others))
    assert_timed(times.iloc[:, 1:])


def test_accelerator(shrink, run, small_workloads, graphs, tmp_path):
    from benchmarks.accelerator import write

    shrink("accelerator.write", ROWS=64)
    run("accelerator", "write", file := tmp_path / "programs.npz", folders=False)
    with np.load(file) as arrays:
        names = [key.removesuffix("/program") for key in arrays if key.endswith("/program")]
        assert len(names) == 9 and len(arrays["input/0"]) == write.ROWS
        for name in names:
            assert b"stablehlo." in arrays[f"{name}/program"].item()
            assert np.isfinite(arrays[f"{name}/answer"]).all() and arrays[f"{name}/answer"].any()
    if installed("jax"):
        (table,) = run("accelerator", "run", file, folders=False)
        assert list(table.index) == names
        assert_within(table["largest"], 0, 1e-3)
