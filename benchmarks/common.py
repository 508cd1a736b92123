"""What the benchmark scripts share: arguments, resumable results, timing and Markdown tables."""

import argparse
import json
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np


def parser(description: str | None, needs_data: bool = True) -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(description=description)
    result.add_argument("--data", type=Path, required=needs_data, help="the folder of data sets")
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


def seconds(job: Callable[[], Any]) -> float:
    start = time.perf_counter()
    job()
    return time.perf_counter() - start


def median_seconds(jobs: Sequence[Callable[[], Any]], repeats: int) -> list[float]:
    """The jobs take turns, after a warm-up, so that a drift in the machine's speed hits all."""
    rounds = [[seconds(job) for job in jobs] for _ in range(repeats + 2)]
    return np.median(rounds[2:], 0).tolist()
