"""Reading the tables that a benchmark prints, and stand-ins for its processes."""

import re
from concurrent.futures import Executor, Future
from importlib.util import find_spec
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest

from tests.support import about_tensorflow

MARKS = [pytest.mark.slow, about_tensorflow]
POINTS = 16
_NUMBER = re.compile(r"[-+]?\d[\d,]*\.?\d*(?:e[-+]\d+)?")


def installed(library):
    return find_spec(library) is not None


def tables_in(printed):
    """Each Markdown table as text, by its header and its first column. None has a NaN or an inf."""
    lines = [line[2:-2].split(" | ") for line in printed.splitlines() if line.startswith("| ")]
    starts = [i - 1 for i, cells in enumerate(lines) if set(cells) == {"---"}]
    tables = []
    for start, end in pairwise([*starts, None]):
        header, _, *rows = lines[start:end]
        assert rows and {len(row) for row in rows} == {len(header)}, (header, rows)
        assert not re.search(r"\b(nan|inf)\b", str(rows)), (header, rows)
        tables.append(pd.DataFrame([row[1:] for row in rows], [row[0] for row in rows], header[1:]))
    return tables


def figures(cells):
    """The first number in each of the cells."""
    return np.array([float(_NUMBER.search(cell)[0].replace(",", "")) for cell in np.ravel(cells)])


def assert_within(cells, low, high):
    found = figures(cells)
    assert len(found) and np.all((low <= found) & (found <= high)), f"{low} to {high}:\n{cells}"


def assert_timed(cells):
    """How long anything took is the machine's affair."""
    assert_within(cells, 0, np.inf)


class InThisProcess(Executor):
    """For `ProcessPoolExecutor`. A new process would import TensorFlow, and lose our patches."""

    def __init__(self, *arguments):
        pass

    def submit(self, function, *arguments):
        future = Future()
        future.set_result(function(*arguments))
        return future
