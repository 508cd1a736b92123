"""Many series at once: the monthly median house price in each of Texas's cities."""

from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np
import pandas as pd
from keras import layers

from benchmarks.common import cached, print_table
from benchmarks.deployed.splits import frame
from benchmarks.guarantees.intervals import interval_score
from keras_nnip import attach, calibrate, predict, track

PAST, LEAST_MONTHS = 12, 48
NETWORKS = ("Last 12 prices", "Last 12 changes", "The table's columns")
# The years in which validation starts, tracking starts, and tracking ends.
PERIODS = {"tuning": (2004, 2005, 2010), "test": (2008, 2010, 2016)}


class Series(NamedTuple):
    x: np.ndarray
    y: np.ndarray
    city: np.ndarray
    date: np.ndarray

    def between(self, start: float, end: float) -> "Series":
        return Series(*(column[(start <= self.date) & (self.date < end)] for column in self))


def series(root: Path, name: str) -> Series:
    """In time order. Prices are in logs, and windows have no missing month."""
    table = frame(root, "houses").sort_values(["date", "city"])
    price, cities = 3 * np.log(table["median"] / 1e5), table.groupby("city")
    x = pd.concat([price.groupby(table.city).shift(lag) for lag in range(1, PAST + 1)], axis=1)
    whole = np.isclose(table.date - cities.date.shift(PAST), 1)
    if "changes" in name:
        x, price = x.sub(x.mean(axis=1), axis=0), price - x.mean(axis=1)
    elif "columns" in name:
        numbers = np.c_[table.year - 2005, table.month, np.log1p(table.iloc[:, 4:7])] / 4
        x = np.c_[numbers, pd.get_dummies(table.city)]
    columns = np.asarray(x, "float32"), price, table.city.to_numpy(str), table.date
    return Series(*(np.asarray(column)[whole] for column in columns))


def calibrated(root: Path, cache: Path, name: str, period: str) -> tuple[keras.Model, Series]:
    """The model, and the later rows of the cities that have enough of them."""
    rows, (validated, start, end) = series(root, name), PERIODS[period]
    train, validation = rows.between(0, validated)[:2], rows.between(validated, start)[:2]
    path = cache / "networks" / f"houses {name} {period}.keras"
    if not path.exists():
        keras.utils.set_random_seed(0)
        body = [layers.Dense(64, "relu"), layers.Dense(64, "relu"), layers.Dense(1)]
        network = keras.Sequential([keras.Input(rows.x.shape[1:]), *body])
        network.compile(keras.optimizers.Adam(0.002), "mse", steps_per_execution=16)
        stop = keras.callbacks.EarlyStopping(patience=5, restore_best_weights=True)
        network.fit(*train, 64, 60, 0, [stop], validation_data=validation)
        path.parent.mkdir(parents=True, exist_ok=True)
        network.save(path)
    model = attach(keras.saving.load_model(path))
    calibrate(model, *train, validation_data=validation)
    later = rows.between(start, end)
    cities, months = np.unique(later.city, return_counts=True)
    kept = np.isin(later.city, cities[months >= LEAST_MONTHS])
    return model, Series(*(column[kept] for column in later))


def _followed(root: Path, cache: Path, name: str, period: str) -> dict[str, Any]:
    """Each month's intervals are made before its outcomes arrive."""
    model, rows = calibrated(root, cache, name, period)
    ends = {"untracked": [np.array(predict(model, rows.x).interval())], "one factor": []}
    ends["by city"] = []
    for date in np.unique(rows.date):
        x, y, city, _ = rows.between(date, date + 0.01)
        dist = predict(model, x)
        ends["one factor"] += [np.array(dist.interval())]
        ends["by city"] += [np.array(dist.interval(groups=city if date > rows.date[0] else None))]
        track(model, x, y, groups=city)
    found = {}
    for kind, parts in ends.items():
        low, high = np.concatenate(parts, 1)[..., 0]
        covered = pd.Series((low <= rows.y) & (rows.y <= high)).groupby(rows.city).mean()
        found[kind] = {"cities": list(covered), "score": interval_score(rows.y, low, high).mean()}
    return found


def run(root: Path, cache: Path) -> None:
    rows = []
    for period in PERIODS:
        for name in NETWORKS:
            path = cache / "guarantees" / "ours" / f"houses {name} {period}.json"
            found = cached(path, lambda n=name, p=period: _followed(root, cache, n, p))
            for kind, each in found.items():
                cities = 100 * np.array(each["cities"])
                off, score = np.abs(cities - 90), each["score"] / found["one factor"]["score"]
                figures = [cities.mean(), cities.min(), cities.max(), off.mean(), off.max()]
                shown = (f"{figure:.1f}" for figure in figures)
                rows += [[f"{name}, {period}", kind, len(cities), *shown, f"{score:.3f}"]]
    header = ["", "", "Cities", "Mean", "Least", "Most", "From 90: mean", "At worst", "Score"]
    print_table(
        "Houses: each city's 90% coverage, and interval score over one factor's", header, rows
    )
