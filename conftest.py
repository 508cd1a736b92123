"""Seeds every test, and gives the docstring examples their names."""

import gc
import os

import keras
import numpy as np
import pytest
import tensorflow as tf
import tensorflow_probability as tfp

import keras_nnip
from tests import support

# They have no examples, and need packages that the tests do not.
collect_ignore_glob = ["keras_nnip/_backend/on_*.py"]


def pytest_configure(config):
    # Code that AutoGraph cannot convert fails a test. A user would get a page of warnings.
    os.environ["AUTOGRAPH_STRICT_CONVERSION"] = "1"
    # Parallel workers inherit these. With a pool of threads each, they would fight for the cores.
    if getattr(config.option, "numprocesses", None):
        for name in ("OMP_NUM_THREADS", "TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS"):
            os.environ.setdefault(name, "1")
    # Most of a test's time goes into tracing and compiling functions that run once.
    tf.debugging.disable_traceback_filtering()
    gc.set_threshold(100_000)
    if support.BACKEND != "tensorflow":
        # The GP's graphs are the same ones that the run on TensorFlow's backend optimises.
        tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})
    if support.BACKEND == "jax":
        import jax

        jax.config.update("jax_disable_most_optimizations", True)


@pytest.hookimpl(tryfirst=True)
def pytest_fixture_setup(fixturedef):
    # A shared fixture is built before a test's own seed, so it would depend on what ran before it.
    if fixturedef.scope != "function":
        keras.utils.set_random_seed(0)


@pytest.fixture(autouse=True, scope="module")
def _free_memory():
    yield
    if support.BACKEND == "jax":
        import jax

        # It keeps a program for each op and shape, which over all tests comes to many gigabytes.
        jax.clear_caches()
    gc.collect()


@pytest.fixture(autouse=True)
def _seed_and_example_names(request, tmp_path):
    keras.utils.set_random_seed(0)
    if isinstance(request.node, pytest.DoctestItem):
        # Keras 3.6 prints on export whatever it is told.
        keras.config.disable_interactive_logging()
        request.addfinalizer(keras.config.enable_interactive_logging)
        names = request.getfixturevalue("doctest_namespace")
        x, y = support.table()
        names.update({name: getattr(keras_nnip, name) for name in keras_nnip.__all__})
        names.update(keras=keras, np=np, tf=tf, tfp=tfp, x=x, y=y, tmp_path=tmp_path)
        if "calibrated_model" in request.node.dtest.docstring:
            names["calibrated_model"] = support.calibrated()
