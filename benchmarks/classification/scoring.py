"""How well a score tells unknown inputs from known ones, and how good the probabilities are."""

import numpy as np
from scipy import stats

# By name: "NLL", "Accuracy", and "AUROC <set>" and "False alarms <set>" for each unknown set.
Scores = dict[str, float]
# By set of inputs: "test", and the unknown ones.
Arrays = dict[str, np.ndarray]


def detection(strangeness: Arrays) -> Scores:
    """In per cent. False alarms are the test rows flagged along with 95% of the unknown ones."""
    known, scores = strangeness["test"], {}
    for name, unknown in strangeness.items():
        if name != "test":
            wins = stats.mannwhitneyu(unknown, known).statistic
            threshold = np.quantile(unknown, 0.05, method="lower")
            scores[f"AUROC {name}"] = 100 * wins / (len(known) * len(unknown))
            scores[f"False alarms {name}"] = 100 * np.mean(known >= threshold)
    return scores


def fit(log_probs: np.ndarray, labels: np.ndarray) -> Scores:
    return {
        "NLL": -float(np.mean(log_probs[np.arange(len(labels)), labels])),
        "Accuracy": 100 * np.mean(log_probs.argmax(1) == labels),
    }
