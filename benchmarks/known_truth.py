"""The Normal's split into noise and the network's own error, where both are known.

With --development it draws other functions and rows, for choosing constants.
"""

import warnings
from pathlib import Path
from typing import NamedTuple

import keras
import numpy as np
from keras import layers

import keras_nnip
from benchmarks import common

TEST_ROWS, VALIDATION_SHARE, Z90 = 4000, 0.2, 1.645
UNDERTRAINED_STEPS, OVERTRAINED_STEPS = 60, 12_000


class Case(NamedTuple):
    columns: int
    rows: int
    noise: float  # its root mean square
    changing: bool = False
    training: str = "stopped early"

    def __str__(self) -> str:
        noise = f"{'changing' if self.changing else 'constant'} noise {self.noise}"
        return f"{self.columns} columns, {self.rows:,} rows, {noise}, {self.training}"


CASES = (
    *(Case(2, rows, 0.5) for rows in (500, 8000)),
    *(Case(10, rows, 0.5) for rows in (500, 2000, 8000, 40_000)),
    Case(30, 2000, 1.0),
    Case(30, 20_000, 1.0),
    Case(10, 8000, 0.05),
    *(Case(columns, rows, 0.5, True) for columns, rows in ((2, 2000), (10, 8000), (30, 20_000))),
    *(Case(columns, 2000, 0.5, False, "undertrained") for columns in (2, 10)),
    *(Case(columns, 2000, 0.5, False, "overtrained") for columns in (2, 10)),
)


class Truth(NamedTuple):
    x: np.ndarray
    y: np.ndarray
    function: np.ndarray
    noise_sd: np.ndarray


def draw(case: Case, seed: int) -> list[Truth]:
    """Training, validation and test rows. The function is a sum of waves, bends and products."""
    rng, ends = np.random.default_rng(seed), [case.rows, round(case.rows * (1 + VALIDATION_SHARE))]
    x = rng.normal(size=(ends[1] + TEST_ROWS, case.columns))
    directions = rng.normal(size=(case.columns, 6)) * 0.7 ** np.arange(case.columns)[:, None]
    u = (x @ (directions / np.linalg.norm(directions, axis=0))).T
    function = np.sin(2 * u[0]) + np.abs(u[1]) + 0.5 * u[2] * u[3] + np.tanh(2 * u[4])
    function += 0.5 * x.sum(1) / np.sqrt(case.columns)
    noise_sd = np.exp(case.changing * np.tanh(u[5]))
    noise_sd *= case.noise / rms(noise_sd)
    y = function + noise_sd * rng.normal(size=len(x))
    columns = x.astype("float32"), y.astype("float32"), function, noise_sd
    return [Truth(*parts) for parts in zip(*(np.split(c, ends) for c in columns), strict=True)]


def rms(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(np.square(values))))


def network(case: Case, seed: int, cache: Path) -> keras.Model:
    path = cache / "networks" / f"known truth {seed}, {case}.keras"
    if not path.exists():
        train, validation, _ = draw(case, seed)
        keras.utils.set_random_seed(seed)
        hidden = [layers.Dense(64, "relu") for _ in range(2)]
        model = keras.Sequential([keras.Input((case.columns,)), *hidden, layers.Dense(1)])
        model.compile(keras.optimizers.Adam(0.003), "mse", steps_per_execution=16)
        steps = {"undertrained": UNDERTRAINED_STEPS}.get(case.training, OVERTRAINED_STEPS)
        stopping = keras.callbacks.EarlyStopping(patience=6, restore_best_weights=True)
        checks = {"validation_data": validation[:2], "callbacks": [stopping]}
        checks = checks if case.training == "stopped early" else {}
        model.fit(*train[:2], 128, steps * 128 // case.rows, verbose=0, **checks)
        path.parent.mkdir(parents=True, exist_ok=True)
        model.save(path)
    return keras.saving.load_model(path, compile=False)


def figures(case: Case, seed: int, cache: Path, validated: bool) -> list[float]:
    """The network's error, the two sds over their truths, and the epistemic interval's coverage."""
    (train, validation, test), model = draw(case, seed), network(case, seed, cache)
    model = keras_nnip.attach(model)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", keras_nnip.UncertaintyWarning)
        keras_nnip.calibrate(model, *train[:2], validation_data=validation[:2] * validated or None)
    dist = keras_nnip.predict(model, test.x)
    error = np.ravel(dist.mean()) - test.function
    noise, epistemic = (
        np.ravel(v) ** 0.5 for v in (dist.noise_variance(), dist.epistemic_variance())
    )
    held = 100 * np.mean(np.abs(error) <= Z90 * epistemic)
    return [rms(error), rms(noise) / rms(test.noise_sd), rms(epistemic) / rms(error), held]


def main() -> None:
    parser = common.parser(__doc__, needs_data=False)
    parser.add_argument("--development", action="store_true")
    arguments = parser.parse_args()
    header = ["Case", "Network's error", "Noise sd over the truth"]
    header += ["Epistemic sd over the error", "90% interval holds"]
    for validated, title in ((True, "With validation rows"), (False, "With none")):
        found = (figures(c, int(arguments.development), arguments.cache, validated) for c in CASES)
        rows = [
            [case, *(f"{value:.2f}" for value in each[:3]), f"{each[3]:.0f}%"]
            for case, each in zip(CASES, found, strict=True)
        ]
        common.print_table(title, header, rows)


if __name__ == "__main__":
    main()
