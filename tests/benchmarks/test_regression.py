"""The benchmarks on the regression tables."""

import numpy as np
import pytest

from benchmarks.deployed import splits
from tests.benchmarks.support import MARKS, assert_within, figures

pytestmark = MARKS


def test_regression(shrink, run, tmp_path):
    from benchmarks.regression.__main__ import PEERS, SETS_OF

    def or_constant(peer):
        def forecast(*arguments):
            try:
                return peer(*arguments)
            except ModuleNotFoundError as error:
                if error.name.partition(".")[0] not in ("catboost", "mapie", "ngboost"):
                    raise
                return PEERS["constant"](*arguments)

        return forecast

    peers = {name: or_constant(peer) for name, peer in PEERS.items()}
    shrink("regression.__main__", PEERS=peers, SETS_OF=dict.fromkeys(SETS_OF, ("concrete",)))
    tables = run("regression", "--by-set", tmp_path / "by set")
    random, gap, overfit = (table for table in tables if "CRPS" in table)
    assert {"predictive()", "Normal", *PEERS} <= set(random.index)
    assert {"predictive()", "ensemble"} <= set(gap.index) and "constant" in overfit.index
    for table in (random, gap, overfit):
        assert_within(table["CRPS"], 0.4, 2)
    assert_within(random.loc["predictive()", "90% off by"], 0, 12)
    by_set = (tmp_path / "by set").read_text()
    assert "concrete" in by_set and "predictive()" in by_set


def test_tune(shrink, data, monkeypatch, capsys):
    from benchmarks.regression import tune

    shrink("regression.tune", SETS=["concrete"])
    monkeypatch.setattr("sys.argv", ["tune", "--data", str(data)])
    tune.main()
    losses = [line.rpartition(") ")[2] for line in capsys.readouterr().out.splitlines()]
    assert len(losses) == 2 * (6 + 12)
    assert_within(losses, -1, 1)


def test_kinds(shrink, run):
    shrink("regression.kinds", COUNT_FOLDS=[0], BOUNDED=["MedExp"])
    counts, bounds = run("regression.kinds")
    assert [*counts.index, *bounds.index] == ["0", "MedExp"]
    assert_within(counts.iloc[:, :4], 1.2, 2.8)
    assert_within(bounds[["CRPS without", "CRPS with"]], 0.05, 0.4)
    assert_within(bounds[["On the lower bound (%)", "Predicted"]], 15, 45)
    assert_within([counts["90% coverage"], bounds["90% coverage"]], 75, 99)


def test_deployed(shrink, run, normal_only):
    shrink("deployed.splits", TABLES={"random": ["hotels"], "later": ["hotels"]})
    random, later, summary, pupils = run("deployed")
    assert [*random.index, *later.index] == 2 * ["hotels"]
    assert list(summary.index) == ["random, the four largest", "random", "later"]
    for table in (random, later):
        assert_within(table["CRPS"], 0.5, 1.5)
        assert_within(table[["90%", "Peer's 90%", "Normal's 90%"]], 70, 100)
    assert list(pupils.index) == ["known", "new", "both", "none"]
    assert_within(pupils, 70, 100)


@pytest.mark.parametrize("kind", splits.TABLES)
def test_each_deployed_split_shares_out_the_rows(data, kind):
    (split,) = splits.Case("houses", kind).splits(data)
    parts = [y for _, y in (split.train, split.validation, split.test)]
    assert len(np.unique(np.concatenate(parts))) == sum(map(len, parts))
    assert sum(map(len, parts)) == len(splits.frame(data, "houses"))


def test_known_truth(shrink, run):
    from benchmarks.known_truth import Case

    shrink("known_truth", CASES=[case := Case(8, 300, 0.5)], TEST_ROWS=500)
    validated, alone = run("known_truth")
    for table in (validated, alone):
        assert list(table.index) == [str(case)]
        assert_within(table.iloc[:, :3], 0.3, 3)
        assert_within(table["90% interval holds"], 50, 100)


def test_updates(shrink, run):
    shrink("updates", SOURCES=["concrete"], FIRST_ROWS=[40], SEEDS=1, ADDED=(0, 40))
    (table,) = run("updates")
    assert len(table) == 6
    assert_within(table.iloc[:3], 0.5, 1.5)
    assert_within(table.loc[["90% holds, first", "90% holds, last"]], 60, 100)


def test_active_learning(shrink, run, normal_only):
    shrink("active_learning", SETS=["concrete"], SEEDS=[0, 1], LABELS=[30, 60], CANDIDATES=100)
    summary, rounds = run("active_learning")
    assert list(summary["Picking"]) == ["random", "suggest", "top variance"]
    assert_within(rounds[["30", "60"]], 0.3, 1)
    assert len(set(rounds["30"])) == 1 < len(set(rounds["60"]))


def test_toys(shrink, run, normal_only):
    shrink("toys", SEEDS=1)
    (table,) = run("toys")
    snelson, clusters, motorcycle, *coverages = figures(table["Seed 0"])
    assert snelson > 1 and clusters > 1 and motorcycle > 1
    assert len(coverages) == 2 and all(0 < each <= 100 for each in coverages)


def test_monitoring(shrink, run, normal_only):
    # The table has too few rows for batches of the other two sizes.
    shrink("monitoring", FEATURES=["clinc-words"], SIZES=(2000, 200, 5000))
    alarms, faults, explained, features = run("monitoring", "--tables", "concrete", "--repeats", 2)
    assert list(alarms.index) == ["concrete", "All"]
    assert_within(alarms["200 rows"], 0, 50)
    assert_within(faults.loc["concrete", ["Stuck", "Units × 2.54"]], 100, 100)
    assert_within(explained.loc["concrete", "By 1,000 sd"], 90, 100)
    clean, mixed = figures(features.loc["clinc-words"])
    assert clean < mixed == 100
