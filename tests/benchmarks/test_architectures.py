"""The parts of `benchmarks.architectures`."""

import pytest

from tests.benchmarks.support import MARKS, assert_timed, assert_within

pytestmark = MARKS


@pytest.fixture
def architectures(normal_only, run):
    return lambda part: run("architectures", "--parts", part)


def test_columns(shrink, architectures):
    shrink("architectures.columns", TABLES=["Wage"])
    (table,) = architectures("columns")
    assert list(table.index) == ["Wage", "Median", "Worst", "Ahead on"] and table.shape[1] == 8
    assert_within(table.loc["Wage"], 0.5, 1.6)


def test_exposure(shrink, architectures):
    from benchmarks.architectures.exposure import Kind

    shrink("architectures.exposure", KINDS={"Poisson": Kind(rows=400)}, TEST_ROWS=600, SEEDS=[0])
    (table,) = architectures("exposure")
    assert list(table.index) == ["Poisson"]
    assert_within(table.filter(like="NLL"), -0.3, 0.2)
    assert_within(table["Doubling"], 1.8, 2.2)
    assert_within(table.filter(like="coverage"), 75, 98)


def test_last_value(shrink, architectures):
    shrink("architectures.last_value", SERIES=["Texas house prices"], SEEDS=[0])
    (table,) = architectures("last_value")
    assert_within(table.loc["Texas house prices", "Rows"], 300, 480)
    assert_within(table[["90% coverage", "That of a constant width"]], 70, 100)
    assert_within(table["Interval score over that's"], 0.5, 1.6)


def test_pixels(shrink, architectures):
    name = "Four 16-channel convolutions"
    shrink("architectures.pixels", BODIES=[name], SEEDS=[0], COUNTS=(8, 4, 4), BATCH=4)
    (table,) = architectures("pixels")
    assert list(table.index) == [f"{name}, seed 0"]
    assert_timed(table.iloc[:, :4])
    assert_within(table.iloc[:, 4:], 0.1, 1.5)
