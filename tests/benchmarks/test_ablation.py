"""The benchmark that switches off each mechanism of calibration."""

import numpy as np
import pytest

from benchmarks.ablation.mechanisms import MECHANISMS
from keras_nnip._core import recipe
from tests import support
from tests.benchmarks.support import MARKS, figures

pytestmark = MARKS


@pytest.mark.parametrize("name", MECHANISMS)
def test_each_mechanism_names_code_and_tests_that_exist(name):
    mechanism, before = MECHANISMS[name], recipe.RECIPE
    with mechanism.switched_off():
        assert (before != recipe.RECIPE) == any(":" not in each for each in mechanism.changes)
    assert recipe.RECIPE is before
    if mechanism.fault:
        file, words = mechanism.fault.split(": ")
        tests = (support.ROOT / "tests" / file).read_text(encoding="utf-8")
        assert all(word in tests for word in words.split(" or "))


def test_ablation(shrink, run):
    from benchmarks.ablation.cases import SUITES

    shrink("ablation.cases", SUITES={"random": {"concrete": SUITES["random"]["concrete"]}})
    (table,) = run("ablation", "--only", "A scale that varies")
    changes = figures(table.loc["A scale that varies", ["Worst", "Best"]])
    assert np.any(changes) and np.all(np.abs(changes) < 50)
