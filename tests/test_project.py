"""The rules that keep the package readable."""

import ast
import graphlib
import inspect
import os
import re
from importlib import metadata

import keras
import numpy as np
import pytest
import tensorflow as tf
import tensorflow_probability as tfp

import keras_nnip
from tests import support

PACKAGE = support.ROOT / "keras_nnip"
# A module may import from its own tier and from those before it.
WITHOUT_KERAS = [
    *["_version", "_warnings", "_core", "_likelihoods", "_gp", "_predictive", "_offsets"],
    *["_classes", "_conformal", "_tasks", "_screening", "_novelty", "_sketch", "_inference"],
    "_format",
]
TIERS = [
    *WITHOUT_KERAS,
    *["_private", "_backend", "kernels", "_graph", "_layer", "losses", "metrics", "_data"],
    *["_monitoring", "_export", "_api", "plots", "__init__", "sklearn"],
]


def _imports(path):
    """Also those that only an annotation needs."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_one_way():
    for path in PACKAGE.rglob("*.py"):
        tier = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for top, second, *_ in (f"{name}.".split(".") for name in _imports(path)):
            assert top != "keras_nnip" or TIERS.index(second) <= TIERS.index(tier), (path, second)
            assert top != "keras" or tier not in WITHOUT_KERAS, path
            assert (top, second) != ("keras", "src") or tier == "_private", path


def test_no_modules_import_each_other_in_a_circle():
    paths = {
        ".".join(p.relative_to(support.ROOT).with_suffix("").parts): p
        for p in PACKAGE.rglob("*.py")
    }
    graph = {
        module: {part for name in _imports(path) for part in (name, name.rpartition(".")[0])}
        & paths.keys()
        for module, path in paths.items()
    }
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(paths)


def test_every_public_name_has_an_example():
    public = [getattr(keras_nnip, name) for name in keras_nnip.__all__]
    public += [getattr(m, name) for m in public if inspect.ismodule(m) for name in m.__all__]
    assert not [item for item in public if not inspect.ismodule(item) and ">>>" not in item.__doc__]


def test_the_version_is_the_installed_one_and_the_changelog_has_the_projects():
    installed = [each.version for each in metadata.distributions(name="keras-nnip")]
    assert keras_nnip.__version__ == [*installed, "0+unknown"][0]
    project = re.search('version = "(.*)"', (support.ROOT / "pyproject.toml").read_text())[1]
    assert f"## {project}" in (support.ROOT / "CHANGELOG.md").read_text(encoding="utf-8")


def test_importing_changes_nothing_and_warns_of_nothing():
    script = """
import logging, sys, warnings, keras, numpy as np, tensorflow_probability as tfp
tfp.distributions.Normal
def state():
    handlers, seed = list(logging.root.handlers), np.random.get_state()[1].tolist()
    return dict(vars(keras.Model)), keras.config.floatx(), handlers, seed
before, modules = state(), set(sys.modules)
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    import keras_nnip
assert not [w for w in caught if "keras_nnip" in w.filename] and state() == before
assert "matplotlib" not in set(sys.modules) - modules
print("clean")
"""
    assert "clean" in support.run_python("-c", script)


@pytest.mark.parametrize(
    "draw",
    [
        lambda: tf.random.normal([4]),
        lambda: tf.random.uniform([4], seed=1),
        lambda: tfp.distributions.Normal(0.0, 1.0).sample(4),
        lambda: next(iter(tf.data.Dataset.range(50).shuffle(50).batch(50))),
    ],
)
def test_a_seed_repeats_the_draws_although_conftest_keeps_the_kernels(draw):
    first = draw()
    keras.utils.set_random_seed(0)
    np.testing.assert_array_equal(draw(), first)


def test_the_quick_start_runs(tmp_path):
    environment = {**os.environ, "MPLBACKEND": "agg"}
    printed = support.run_python("examples/quickstart.py", tmp_path / "plot.png", env=environment)
    assert "NLL" in printed and (tmp_path / "plot.png").stat().st_size > 1000


@pytest.mark.parametrize(
    "path",
    sorted([*support.ROOT.glob("*.md"), *support.ROOT.glob("docs/**/*.md")]),
    ids=lambda p: p.name,
)
def test_links_in_the_docs_lead_somewhere(path):
    prose = re.sub("```.*?```", "", path.read_text(encoding="utf-8"), flags=re.DOTALL)
    for target in re.findall(r"\]\((?!http)([^)#]+)", prose):
        assert (path.parent / target).exists(), target
