"""Users' labels and our figures, as text and as JSON."""

import datetime
import math
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

MOST_NAMED = 5  # how many things of one kind a message names


def label_text(label: Hashable) -> str:
    """The label as text. A time at midnight is shown as a date."""
    is_date = isinstance(label, datetime.datetime) and label.time() == datetime.time()
    return str(label).partition(" ")[0] if is_date else str(label)


def percent(share: float) -> str:
    """A whole percentage, but with one decimal within a point of 0% or 100%."""
    return f"{share:.{int(0 < min(share, 1 - share) < 0.01)}%}"


def as_json(value: object) -> Any:
    """The value as lists, dicts with text keys, text and numbers. NaN and infinity become None."""
    value = value.item() if isinstance(value, np.generic) else value
    value = value._asdict() if hasattr(value, "_asdict") else value
    if isinstance(value, Mapping):
        keys = list(map(label_text, value))
        keys = keys if len(set(keys)) == len(keys) else list(map(repr, value))  # as for 1 and "1"
        return dict(zip(keys, map(as_json, value.values()), strict=True))
    if isinstance(value, list | tuple):
        return list(map(as_json, value))
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if value is None or isinstance(value, int | str) else label_text(value)
