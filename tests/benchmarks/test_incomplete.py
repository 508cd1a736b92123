"""The parts of `benchmarks.incomplete`."""

import pytest

from tests.benchmarks.support import MARKS, assert_timed, assert_within

pytestmark = MARKS


@pytest.fixture
def incomplete(rdatasets, normal_only, run):
    return lambda part: run("incomplete", "--parts", part)


def test_missing(shrink, incomplete):
    shrink("incomplete.missing", _SOURCES=["concrete"], MASKS=["30% of the first"])
    (table,) = incomplete("missing")
    assert list(table.index) == ["30% of the first"]
    assert_within(table[["90% coverage", "That of complete rows"]], 80, 98)
    assert_within(table[["CRPS over theirs", "The other outputs'"]], 0.7, 1.3)


def test_many_outputs(shrink, incomplete):
    shrink("incomplete.missing", _TIMED_SHAPES=[(900, 2)])
    (table,) = incomplete("many-outputs")
    assert table.loc["900", "Outputs"] == "2"
    assert_timed(table["Time"])


def test_censored(shrink, incomplete):
    # It adds one whole table to those of the list.
    shrink("incomplete.censored", HELD_OUT=[], KINDS=["at random"])
    (table,) = incomplete("censored")
    assert list(table.index) == ["at random"]
    assert_within(table[["90% coverage", "Guaranteed lower bound"]], 80, 100)
    assert_within(table["CRPS over the true targets'"], 0.8, 1.3)


def test_survival(shrink, incomplete):
    shrink("incomplete.survival", _SOURCES=["gbsg"], _SEEDS=1)
    (table,) = incomplete("survival")
    assert_within(table.loc["gbsg", "Censored"], 25, 50)
    assert_within(table["Our score"], 0.02, 0.2)
    assert_within(table.iloc[:, 2:], 0.7, 1.3)


def test_population(shrink, incomplete):
    shrink("incomplete.population", _HELD_OUT=["protein"], _DRAWS=1)
    shrink("incomplete.population", _HELD_OUT_ROWS=250, _POPULATION_ROWS=250)
    (table,) = incomplete("population")
    assert len(table) == 2
    assert_within(table["No weights"], 30, 100)
    assert_within(table[["Given", "Learnt"]], 60, 100)
