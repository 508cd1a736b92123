"""Missing targets, censored targets, survival tables, and another population."""

from benchmarks import parts
from benchmarks.incomplete import censored, missing, population, survival

PARTS = {
    "missing": missing.run,
    "many-outputs": missing.time_many_outputs,
    "censored": censored.run,
    "survival": survival.run,
    "population": population.run,
}


if __name__ == "__main__":
    parts.main(__doc__, PARTS)
