"""Missing targets, censored targets, survival tables, and another population."""

import warnings

import keras_nnip
from benchmarks import common
from benchmarks.incomplete import censored, missing, population, survival

PARTS = {
    "missing": missing.run,
    "many-outputs": missing.time_many_outputs,
    "censored": censored.run,
    "survival": survival.run,
    "population": population.run,
}


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--development", action="store_true", help="the data to make choices on")
    arguments = parser.parse_args()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", keras_nnip.UncertaintyWarning)
        for part in arguments.parts:
            PARTS[part](arguments.data, arguments.cache, arguments.development)


if __name__ == "__main__":
    main()
