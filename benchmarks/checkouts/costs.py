"""What whichever `keras_nnip` is imported costs, on the speed benchmark's MLP."""

import cProfile
import pstats
import resource

import keras
import tensorflow as tf

import keras_nnip
from benchmarks.common import median_seconds, seconds
from benchmarks.speed.workloads import mlp, table


def _network() -> keras.Model:
    keras.utils.set_random_seed(0)
    plain = mlp()
    plain.fit(*table(5000), epochs=10, verbose=0)
    return plain


def calibration(rows: int) -> dict[str, float]:
    """The first in its process, as a user's is."""
    model, data = keras_nnip.attach(_network()), table(rows)
    spent = seconds(lambda: keras_nnip.calibrate(model, *data))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return {f"Calibrating {rows:,} rows, s": spent, f"Peak memory at {rows:,} rows, GB": peak}


def share_in_tensorflow(rows: int) -> dict[str, float]:
    model, data, profile = keras_nnip.attach(_network()), table(rows), cProfile.Profile()
    profile.runcall(keras_nnip.calibrate, model, *data)
    found = pstats.Stats(profile).get_stats_profile()
    ops = (v for name, v in found.func_profiles.items() if "TFE_Py_" in name and "Execute" in name)
    share = sum(each.tottime for each in ops) / found.total_tt
    return {f"Share of calibrating {rows:,} rows in TensorFlow's ops": share}


def interval(rows: int) -> dict[str, float]:
    model, x, found = keras_nnip.attach(plain := _network()), tf.constant(table(rows, 1)[0]), {}
    keras_nnip.calibrate(model, *table(5000))
    for xla in (False, True):
        jobs = (lambda x: model(x).interval()), (lambda x: plain(x))
        graphs = [tf.function(job, jit_compile=xla, autograph=False) for job in jobs]
        ours, forward = median_seconds([lambda g=graph: g(x) for graph in graphs], 300)
        found[f"`interval()` / forward pass{', XLA' * xla}"] = ours / forward
    return found


def update(rows: int) -> dict[str, float]:
    model, data = keras_nnip.attach(_network()), table(rows, 1)
    keras_nnip.calibrate(model, *table(5000))
    (spent,) = median_seconds([lambda: keras_nnip.update(model, *data)], 20 if rows < 100 else 1)
    return {f"`update` of {rows:,} rows, ms": 1000 * spent}
