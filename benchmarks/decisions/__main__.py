"""A classifier's probabilities, how sure they are, `select`, and what `audit` expects."""

from benchmarks import parts
from benchmarks.decisions import expected, imbalanced, known_probability, selection

PARTS = {
    "imbalanced": imbalanced.run,
    "known-probability": known_probability.run,
    "select": selection.run,
    "expected": expected.run,
}


if __name__ == "__main__":
    parts.main(__doc__, PARTS)
