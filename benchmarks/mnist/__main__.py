"""Calibration and novelty on MNIST, beside softmax, temperature scaling and an ensemble."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import keras
import numpy as np
from scipy import optimize, special, stats

import keras_nnip
from benchmarks import common
from benchmarks.mnist import networks
from benchmarks.mnist.networks import MEMBERS, TEST, TRAIN, VALIDATION, digits

NOISE_SEED = 2718
POINTS = (256, 1024)
UNSEEN = "Digits 5–9"
FORMATS = {"NLL": ".4f", "Accuracy": ".2f"}

# By column: "NLL", "Accuracy" in per cent, and the AUROC in per cent on each unfamiliar set.
Scores = dict[str, float]
# By set of images: "test", and the unfamiliar ones.
Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class Task:
    """The rows of the networks that know the first `classes` digits."""

    classes: int
    train: tuple[np.ndarray, np.ndarray]
    validation: tuple[np.ndarray, np.ndarray]
    images: Arrays
    labels: np.ndarray

    def score(self, log_probs: np.ndarray, strangeness: Arrays) -> Scores:
        """NLL and accuracy are reported for all ten digits only."""
        familiar = strangeness["test"]
        scores = {name: auroc(familiar, s) for name, s in strangeness.items() if name != "test"}
        if self.classes < 10:
            return scores
        accuracy = 100 * np.mean(log_probs.argmax(1) == self.labels)
        return {"NLL": nll(log_probs, self.labels), "Accuracy": accuracy, **scores}


def load_task(root: Path, classes: int) -> Task:
    x, y = digits(root, TEST, 10)
    if classes < 10:
        unfamiliar = {UNSEEN: x[y >= classes]}
    else:
        noise = np.random.default_rng(NOISE_SEED).random((2, *x.shape), "float32")
        unfamiliar = {
            "notMNIST": networks.read_images(root, "notmnist")[0][TEST],
            "Noise": noise[0],
            "Noise × 2000": 2000 * noise[1],
            "Rotated 90°": np.rot90(x, axes=(1, 2)).copy(),
        }
    rows = (digits(root, part, classes) for part in (TRAIN, VALIDATION))
    return Task(classes, *rows, {"test": x[y < classes], **unfamiliar}, y[y < classes])


def nll(log_probs: np.ndarray, labels: np.ndarray) -> float:
    return -float(np.mean(log_probs[np.arange(len(labels)), labels]))


def auroc(familiar: np.ndarray, unfamiliar: np.ndarray) -> float:
    wins = stats.mannwhitneyu(unfamiliar, familiar).statistic
    return 100 * wins / (len(familiar) * len(unfamiliar))


def entropy(log_probs: np.ndarray) -> np.ndarray:
    return -np.sum(np.exp(log_probs) * log_probs, -1)


def log_softmax(network: keras.Model, x: np.ndarray) -> np.ndarray:
    """In float64, since float32's probabilities round to 1 and would tie."""
    *body, last = network.layers
    for layer in body:
        x = layer(x)
    kernel, bias = last.get_weights()
    return special.log_softmax(np.asarray(x, "float64") @ kernel + bias, 1)


def fit_temperature(log_probs: np.ndarray, labels: np.ndarray) -> float:
    def cost(temperature: float) -> float:
        return nll(special.log_softmax(log_probs / temperature, 1), labels)

    return optimize.minimize_scalar(cost, bounds=(0.05, 20)).x


def score_probabilities(task: Task, log_probs: Arrays) -> Scores:
    """Each AUROC is the better of entropy's and the top probability's, which favours the peer."""
    by_entropy, by_top = (
        task.score(log_probs["test"], {name: measure(p) for name, p in log_probs.items()})
        for measure in (entropy, lambda p: -p.max(1))
    )
    return {column: max(by_entropy[column], by_top[column]) for column in by_entropy}


def score_peers(task: Task, members: list[keras.Model]) -> dict[str, list[Scores]]:
    plain = [{name: log_softmax(m, x) for name, x in task.images.items()} for m in members]
    x, y = task.validation
    temperatures = [fit_temperature(log_softmax(member, x), y) for member in members]
    scaled = [
        {name: special.log_softmax(p / temperature, 1) for name, p in each.items()}
        for each, temperature in zip(plain, temperatures, strict=True)
    ]
    stacked = {name: np.stack([each[name] for each in plain]) for name in task.images}
    mixed = {name: special.logsumexp(p, 0, b=1 / len(p)) for name, p in stacked.items()}
    information = {name: entropy(mixed[name]) - entropy(p).mean(0) for name, p in stacked.items()}
    return {
        "Softmax": [score_probabilities(task, each) for each in plain],
        "Temperature scaling": [score_probabilities(task, each) for each in scaled],
        "Ensemble": [score_probabilities(task, mixed)],
        "Ensemble, mutual information": [task.score(mixed["test"], information)],
    }


def score_head(
    task: Task, members: list[keras.Model], validate: bool = True, num_points: int | None = None
) -> list[Scores]:
    scores = []
    for member in members:
        model = keras_nnip.attach(member, num_points=num_points)
        validation = task.validation if validate else None
        keras_nnip.calibrate(model, *task.train, validation_data=validation)
        found = {name: keras_nnip.predict(model, x) for name, x in task.images.items()}
        novelty = {name: dist.novelty().numpy()[:, 0] for name, dist in found.items()}
        scores.append(task.score(np.log(found["test"].probs().numpy().clip(1e-38)), novelty))
    return scores


def score_all(root: Path, cache: Path, kind: str, classes: int) -> dict[str, list[Scores]]:
    task = load_task(root, classes)
    members = [networks.trained(root, cache, kind, classes, seed) for seed in range(MEMBERS)]
    jobs = {
        "Head": partial(score_head, task, members),
        "Head, no validation rows": partial(score_head, task, members, validate=False),
        **{
            f"Head, {count} points, first network": partial(
                score_head, task, members[:1], True, count
            )
            for count in POINTS
        },
    }
    if classes < 10:
        # Nothing but novelty is scored here, and validation rows do not change that.
        del jobs["Head, no validation rows"]
    return score_peers(task, members) | {
        name: common.cached(cache / "mnist" / f"{kind}-{classes} {name}.json", job)
        for name, job in jobs.items()
    }


def cell(runs: list[Scores], column: str) -> str:
    values, style = [run[column] for run in runs if column in run], FORMATS.get(column, ".2f")
    figures = common.mean_and_error(values) if len(values) > 1 else values
    return " ± ".join(format(figure, style) for figure in figures)


def main() -> None:
    arguments = common.parser(__doc__).parse_args()
    for kind in networks.EPOCHS:
        ten, five = (score_all(arguments.data, arguments.cache, kind, n) for n in (10, 5))
        columns = [*ten["Head"][0], UNSEEN]
        rows = [
            [name, *(cell(runs + five.get(name, []), column) for column in columns)]
            for name, runs in ten.items()
        ]
        title = f"{kind.upper()}: test NLL, accuracy (%) and AUROC (%)"
        common.print_table(title, ["Method", *columns], rows)
        pairs = zip(ten["Head"], ten["Temperature scaling"], strict=True)
        gaps = [{"NLL": head["NLL"] - peer["NLL"]} for head, peer in pairs]
        print(
            f"\nThe head's NLL less temperature scaling's, network by network: {cell(gaps, 'NLL')}."
        )


if __name__ == "__main__":
    main()
