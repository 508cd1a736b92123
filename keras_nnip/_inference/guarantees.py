"""The blocks that `conformalize` and `track` write."""

from typing import Any

from keras_nnip._likelihoods.protocol import Blocks, Likelihood
from keras_nnip._math.layout import Layout

# What an `update` ends. A new calibration ends all three.
ENDED_BY_UPDATE = ("conformal", "alarms")


def conformal_entries(layout: Layout, likelihood: Likelihood) -> Any:
    return None


def alarm_entries(layout: Layout, likelihood: Likelihood) -> Any:
    return None


def tracking_entries(layout: Layout, likelihood: Likelihood) -> Any:
    return None


def in_force(blocks: Blocks) -> tuple[str | None, int]:
    """`Report.guarantee` and `Report.conformal_rows`."""
    return None, 0


def ending(blocks: Blocks, cause: str) -> list[str]:
    """What to tell the user when `cause`, "calibrate" or "update", ends what is in force."""
    return []
