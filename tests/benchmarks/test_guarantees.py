"""The parts of `benchmarks.guarantees`."""

import pytest

from tests.benchmarks.support import MARKS, assert_timed, assert_within, figures, installed

pytestmark = [*MARKS, pytest.mark.usefixtures("normal_only")]


@pytest.fixture
def guarantees(shrink, run):
    shrink("guarantees.forecasts", PAST=4, STEPS=3)
    return lambda part: run("guarantees", "--parts", part)


def test_intervals(shrink, guarantees):
    shrink("guarantees.intervals", TABLES=["Wage"], LEVELS=(0.5, 0.9))
    if not installed("mapie"):
        peer = {"score": 2.0, "coverage": 0.9, "fifths": 5 * [0.9]}
        peers = dict.fromkeys(["split", "CQR", "symmetric CQR"], peer)
        shrink("guarantees.intervals", _peers=lambda *_: peers)
    coverage, scores = guarantees("intervals")
    assert list(coverage.index) == ["overall", "overall", "grouped", "grouped"]
    assert_within(coverage["Coverage"].iloc[0], 40, 60)
    assert_within(coverage["Coverage"].iloc[1], 83, 97)
    assert list(scores.index) == ["Wage", "Median", "Ahead on"]
    assert_within(scores.loc["Wage", ["split", "CQR", "symmetric CQR"]], 0.5, 1.5)
    assert_within(scores.loc["Wage", "p ≤ 0.01"], 0, 4)


def test_sets(shrink, guarantees):
    shrink("guarantees.sets", TASKS=["clinc-minilm"], PEER_SPLITS=2)
    if not installed("mapie"):
        peers = dict.fromkeys(["lac", "aps", "raps"], 2 * [[1.0, 2.0]])
        shrink("guarantees.sets", _peers=lambda *_: peers)
    sizes, decisions = guarantees("sets")
    assert list(sizes["Level"]) == ["90%", "99%"]
    assert figures(sizes["Coverage"]) == pytest.approx([90, 99], abs=5)
    assert_within(sizes[["Ours", "LAC", "APS"]], 0.8, 3)
    assert_within(decisions.loc["clinc-minilm", "Accepted"], 20, 100)


def test_bands(shrink, guarantees):
    shrink("guarantees.bands", SPLITS=3, JUDGED=200, ETT_SPLITS=1, LEVELS=[0.9])
    shrink("guarantees.forecasts", NETWORKS=["MLP"], MONTH=70)
    simulated, ett = guarantees("bands")
    assert list(simulated.index) == ["Paths", "Padded sequences"]
    assert_within(simulated["Measured"], 80, 98)
    assert_within(ett.loc["MLP"].filter(like="Width"), 0.7, 1.4)
    assert_within(ett.loc["MLP"].filter(like="Coverage"), 70, 100)


def test_labels(shrink, guarantees):
    shrink("guarantees.labels", SPLITS=2, JUDGED=100, SIZE_SPLITS=1, LEVELS=[0.9])
    shrink("guarantees.labels", TASKS=["Digits, MLP"], MOSAICS=(300, 100, 300))
    simulated, digits = guarantees("labels")
    assert list(simulated.index) == ["Tags", "Pixels"]
    assert_within(simulated["Measured"], 82, 98)
    assert_within(digits.loc["Digits, MLP", "Ours over the threshold's"], 0.7, 1.4)
    assert_within(digits.filter(like="Recall"), 70, 100)


def test_forecasts(shrink, guarantees):
    shrink("guarantees.forecasts", NETWORKS=["MLP of changes"], MONTH=4)
    (table,) = guarantees("forecasts")
    assert list(table.index) == ["MLP of changes"]
    assert_within(table[["Sum, tracked", "Sum, untracked"]], 50, 100)
    assert_within(table.filter(like="Score"), 0.4, 2.5)


def test_series(shrink, guarantees):
    shrink("guarantees.series", NETWORKS=["Last 12 changes"], LEAST_MONTHS=6)
    shrink("guarantees.series", PERIODS={"test": (2008, 2010, 2010.5)})
    (table,) = guarantees("series")
    assert list(table[""]) == ["untracked", "one factor", "by city"]
    assert_within(table["Cities"], 4, 4)
    assert_within(table["Mean"], 65, 100)
    assert_within(table["Score"], 0.6, 1.6)


def test_levels(shrink, guarantees):
    shrink("guarantees.levels", DAYS=5, SHOPS=[30], JUDGED_POLICIES=2000)
    shocks, counts = guarantees("levels")
    assert_within(shocks.loc["30"].iloc[:4], 50, 100)
    assert list(counts.index) == ["Estimated", "Conformalised"]
    assert_within(counts["All rows"], 88, 100)


def test_cost(shrink, guarantees):
    shrink("guarantees.cost", OUTPUTS=[1], TIMED_ROWS=[100], TRACED_ROWS=[100])
    times, memory = guarantees("cost")
    assert_timed(times.loc["1", ["conformalize", "track"]])
    assert_within(memory.loc["100"], 0, 100)
