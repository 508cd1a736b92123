"""What the benchmark scripts share: arguments, resumable results and Markdown tables."""

import argparse
import json
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np


def parser(description: str | None) -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(description=description)
    result.add_argument("--data", type=Path, required=True, help="the folder of data sets")
    default = Path.home() / ".cache" / "keras_nnip"
    result.add_argument("--cache", type=Path, default=default, help="for networks and results")
    return result


def cached(path: Path, compute: Callable[[], Any]) -> Any:
    """`compute()`'s result as JSON, kept so that an interrupted run can go on."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.with_suffix(".part").write_text(json.dumps(compute(), default=float))
        path.with_suffix(".part").rename(path)
    return json.loads(path.read_text())


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    print(f"\n### {title}\n")
    for row in [header, len(header) * ["---"], *rows]:
        print("| " + " | ".join(map(str, row)) + " |")


def mean_and_error(values: Any) -> tuple[float, float]:
    return float(np.mean(values)), float(np.std(values, ddof=1) / np.sqrt(len(values)))
