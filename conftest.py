"""Seeds every test, and gives the docstring examples their names."""

import gc
import inspect
import os
import re
from functools import partial
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
import tensorflow_probability as tfp
from tensorflow.python import pywrap_tfe
from tensorflow.python.framework import ops, random_seed

import keras_nnip
from tests import support

# They have no examples, and need packages that the tests do not.
collect_ignore_glob = ["keras_nnip/_backend/on_*.py"]

# A test whose code has one of these is about graphs.
_GRAPH_WORDS = re.compile(r"tf\.function|in_graph|jit_compile|export|saved_model")
_CREATE_OP = ops._create_c_op


def _make_graphs(as_users_do):
    """Optimising a graph, and noting the stack of each op, take longer than its few runs."""
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": not as_users_do})
    ops._create_c_op = partial(_CREATE_OP, extract_traceback=as_users_do)


def _is_about_graphs(item):
    if any(map(item.get_closest_marker, ["optimised", "gpu"])):
        return True
    if isinstance(item, pytest.DoctestItem):
        code = "".join(example.source for example in item.dtest.examples)
    else:
        code = inspect.getsource(item.function)
    return item.path.parent.name == "export" or bool(_GRAPH_WORDS.search(code))


def _keep_kernels_when_seeding():
    """A seed makes TensorFlow rebuild every op and graph, which only a used random op needs."""
    set_seed, get_seed, drawn = tf.random.set_seed, random_seed.get_seed, False

    def noting(op_seed):
        nonlocal drawn
        # A graph's random ops keep their state in that graph, which goes with its test.
        drawn |= tf.executing_eagerly()
        return get_seed(op_seed)

    def seeding(seed):
        nonlocal drawn
        clear = pywrap_tfe.TFE_ContextClearCaches if drawn else lambda handle: None
        with mock.patch.object(pywrap_tfe, "TFE_ContextClearCaches", clear):
            set_seed(seed)
        drawn = False

    tf.random.set_seed, random_seed.get_seed = seeding, noting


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
    _keep_kernels_when_seeding()
    _make_graphs(as_users_do=False)
    if support.BACKEND == "jax":
        import jax

        jax.config.update("jax_disable_most_optimizations", True)


def pytest_collection_finish():
    gc.freeze()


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
    # What is left is modules and cached graphs, which later collections need not walk again.
    gc.freeze()


@pytest.fixture(autouse=True)
def _optimised_where_it_matters(request):
    # On the other backends, the GP's graphs are the same ones that this run optimises.
    if support.BACKEND == "tensorflow" and _is_about_graphs(request.node):
        _make_graphs(as_users_do=True)
        request.addfinalizer(lambda: _make_graphs(as_users_do=False))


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
            names["calibrated_model"] = support.calibrated_copy()
