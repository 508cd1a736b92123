"""The command line of a benchmark that has parts, each with development and held-out data."""

import warnings
from collections.abc import Callable, Mapping
from pathlib import Path

import keras_nnip
from benchmarks import common


def main(description: str | None, parts: Mapping[str, Callable[[Path, Path, bool], None]]) -> None:
    parser = common.parser(description)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--development", action="store_true", help="the data to make choices on")
    arguments = parser.parse_args()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", keras_nnip.UncertaintyWarning)
        for part in arguments.parts:
            parts[part](arguments.data, arguments.cache, arguments.development)
