"""False alarms and power of `audit`, and how often `explain` names the corrupted column.

python -m benchmarks.monitoring --data DIR [--parts alarms faults explain features]
"""

import warnings
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path

import keras
import numpy as np
from scipy import stats

import keras_nnip
from benchmarks import common
from benchmarks.classification import networks as classifiers
from benchmarks.classification import tasks
from benchmarks.regression import data, networks

# The first three were in view while the methods were chosen.
TABLES = ("boston", "bike", "CPS1988", "MedExp", "power", "elevators")
FEATURES = ("clinc-minilm", "clinc-words", "mnist-cnn")
SIZES = (50, 500, 5000)
BATCH = 500
LEVEL = 0.05
_CONTINUOUS = 20  # different values, at least


@cache
def calibrated(root: Path, store: Path, name: str) -> tuple[keras.Model, data.Split, data.Rows]:
    """The model, its split, and all the table's rows that it has not seen."""
    split, network = networks.load(root, store, name)
    model = keras_nnip.attach(network)
    keras_nnip.calibrate(model, *split.train, validation_data=split.validation)
    table, shuffle = data.read_table(root, name), np.random.default_rng(0).permutation
    test, *folds = np.array_split(shuffle(len(table[0])), data.FOLDS)
    known = np.random.default_rng(0).permutation(np.concatenate(folds))
    train = known[len(split.validation[0]) : data.MOST_KNOWN_ROWS]
    whole = data.standardised(table, train, train, np.r_[test, known[data.MOST_KNOWN_ROWS :]])
    assert np.array_equal(whole.train[0], split.train[0])
    return model, split, whole.test


def batches(rows: data.Rows, size: int, count: int) -> Iterator[data.Rows]:
    """Without replacement, since copies are not independent. A small table gives all it has."""
    rng = np.random.default_rng(size)
    for _ in range(count):
        chosen = rng.permutation(len(rows[0]))[:size]
        yield rows[0][chosen], rows[1][chosen]


def scipy_p_values(train: np.ndarray, x: np.ndarray) -> np.ndarray:
    """The peer: Kolmogorov-Smirnov on each column with Bonferroni, given all the training rows."""
    return stats.ks_2samp(train, x, axis=0, method="asymp").pvalue * x.shape[1]


def share(values: list) -> str:
    return f"{100 * np.mean(values):.0f}" if values else "–"


def resplit(model: keras.Model, split: data.Split, fresh: data.Rows, seed: int) -> tuple:
    """Calibrates on other rows, with validation rows if `seed` is odd. Returns those left."""
    x, y = (np.concatenate(part) for part in zip(split.train, split.validation, fresh, strict=True))
    ends = np.cumsum([len(split.train[0]), len(split.validation[0])])
    train, held_out, rest = np.split(np.random.default_rng(seed).permutation(len(x)), ends)
    validation = (x[held_out], y[held_out]) if seed % 2 else None
    keras_nnip.calibrate(model, x[train], y[train], validation_data=validation)
    return x[rest], y[rest]


def false_alarms(load: Callable, names: list[str], repeats: int) -> None:
    """All batches share the chance of one set of training rows, so there are three such sets."""
    table, pooled = [], {size: [] for size in SIZES}
    for name in names:
        model, split, unseen = load(name)
        alarms, weights = {size: [] for size in SIZES}, model.get_weights()
        for seed in range(3):
            fresh = resplit(model, split, unseen, seed) if seed else unseen
            for size, count in zip(SIZES, (2 * repeats, repeats, repeats // 10), strict=True):
                drawn = batches(fresh, size, count * (size <= len(fresh[0])))
                alarms[size] += [keras_nnip.audit(model, x).drift_p_value < LEVEL for x, _ in drawn]
        model.set_weights(weights)
        table += [[name, *split.train[0].shape, len(unseen[0]), *map(share, alarms.values())]]
        pooled = {size: pooled[size] + alarms[size] for size in SIZES}
    header = ["Table", "Training rows", "Columns", "Fresh rows", *(f"{n:,} rows" for n in SIZES)]
    last = ["All", "", "", "", *(f"{100 * np.mean(p):.1f}" if p else "–" for p in pooled.values())]
    common.print_table("Clean batches with drift_p_value < 0.05, in %", header, [*table, last])


def continuous(train: np.ndarray) -> list[int]:
    return [j for j, column in enumerate(train.T) if len(np.unique(column)) >= _CONTINUOUS]


def spoilt(x: np.ndarray, train: np.ndarray, fault: str, rng: np.random.Generator) -> tuple:
    """The rows, which are standardised, and the columns at fault."""
    x, j = x.copy(), int(rng.choice(continuous(train)))
    if fault == "Swapped":
        gaps = stats.ks_2samp(train, train[:, [j] * x.shape[1]], axis=0, method="asymp").statistic
        other = int(np.argmax(gaps))
        x[:, [j, other]] = x[:, [other, j]]
        return x, ({j, other} if gaps[other] > 0.25 else set())
    x[:, j] = {
        "Shifted 0.4 sd": x[:, j] + rng.choice([-0.4, 0.4]),
        "Stuck": np.median(train[:, j]),
        "Units × 2.54": x[:, j] * 2.54,
        "Shuffled": rng.permutation(x[:, j]),
    }[fault]
    return x, {j}


def faults(load: Callable, names: list[str], repeats: int) -> None:
    kinds = ("Shifted 0.4 sd", "Stuck", "Units × 2.54", "Swapped", "Shuffled")
    table, rng = [], np.random.default_rng(0)
    for name in names:
        model, split, fresh = load(name)
        train, cells = split.train[0], [name, min(BATCH, len(fresh[0]))]
        for kind in kinds:
            ours, theirs = [], []
            for clean, _ in batches(fresh, BATCH, repeats):
                x, columns = spoilt(clean, train, kind, rng)
                if columns:
                    found, peer = keras_nnip.audit(model, x), scipy_p_values(train, x)
                    any_will_do = kind == "Shuffled"  # each column is as it was
                    first = found.columns and found.columns[0] in columns
                    ours += [found.drift_p_value < LEVEL and bool(any_will_do or first)]
                    theirs += [peer.min() < LEVEL and (any_will_do or peer.argmin() in columns)]
            cells += [f"{share(ours)} ({share(theirs)})"]
        for moved in (0, keras_nnip.report(model).noise_sd[0]):
            drawn = batches(fresh, BATCH, repeats // 2)
            found = [keras_nnip.audit(model, x, y + moved).warnings for x, y in drawn]
            cells += [share([any("targets" in text for text in each) for each in found])]
        table += [cells]
    header = ["Table", "Rows", *kinds, "Targets as they are", "Targets + 1 noise sd"]
    title = "Found and named first, in % (SciPy's KS test); warnings about the targets"
    common.print_table(title, header, table)


def explanations(load: Callable, names: list[str]) -> None:
    table, rng = [], np.random.default_rng(0)
    for name in names:
        model, split, fresh = load(name)
        clean, train, cells = fresh[0][:300], split.train[0], [name]
        for size in (3, 5, 1000):
            x, columns = clean.copy(), rng.choice(continuous(train), len(clean))
            x[range(len(x)), columns] += size * rng.choice([-1, 1], len(x))
            ours, peer = keras_nnip.explain(model, x).argmax(1), np.abs(x).argmax(1)
            cells += [f"{share(list(ours == columns))} ({share(list(peer == columns))})"]
        table += [cells]
    header = ["Table", "Moved by 3 sd", "By 5 sd", "By 1,000 sd"]
    common.print_table(
        "The corrupted column comes first, in % (the largest z-score)", header, table
    )


def features(root: Path, store: Path, repeats: int) -> None:
    table = []
    for name in FEATURES:
        task = tasks.load(name, root, store)
        model = keras_nnip.attach(classifiers.trained(task, store, 0))
        keras_nnip.calibrate(model, *task.train, validation_data=task.validation, batch_size=512)
        strange, cells = next(iter(task.unknown.values())), [name]
        for mixed in (0, BATCH // 10):
            alarms, rng = [], np.random.default_rng(0)
            for x, _ in batches(task.test, BATCH, repeats):
                x[:mixed] = strange[rng.permutation(len(strange))[:mixed]]
                alarms += [keras_nnip.audit(model, x, batch_size=BATCH).drift_p_value < LEVEL]
            cells += [share(alarms)]
        table += [cells]
    header = ["Task", "Test rows", "With 10% unknown rows"]
    common.print_table("Batches of 500 with drift_p_value < 0.05, in %", header, table)


def main() -> None:
    parser = common.parser(__doc__)
    parts = ["alarms", "faults", "explain", "features"]
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--tables", nargs="+", choices=data.SETS, default=TABLES)
    parser.add_argument("--repeats", type=int, default=20)
    args = parser.parse_args()
    warnings.simplefilter("ignore", keras_nnip.UncertaintyWarning)
    load = partial(calibrated, args.data, args.cache)
    if "alarms" in args.parts:
        false_alarms(load, args.tables, args.repeats)
    if "faults" in args.parts:
        faults(load, args.tables, args.repeats)
    if "explain" in args.parts:
        explanations(load, args.tables)
    if "features" in args.parts:
        features(args.data, args.cache, args.repeats)


if __name__ == "__main__":
    main()
