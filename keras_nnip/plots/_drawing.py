"""The Axes and their labels. Matplotlib is imported here, when a figure is first needed."""

from typing import TYPE_CHECKING, Any

from keras_nnip._core import names
from keras_nnip._data import frames

if TYPE_CHECKING:
    from matplotlib.axes import Axes

INK = "#222222"


def axes_or_new(ax: "Axes | None") -> "Axes":
    if ax is not None:
        if not hasattr(ax, "fill_between"):
            raise TypeError(f"`ax` must be one Matplotlib Axes, or None. Got {type(ax).__name__}.")
        return ax
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError(
            'keras_nnip.plots needs Matplotlib. In the checkout, run: pip install ".[plots]"'
        ) from error
    return pyplot.subplots(layout="constrained")[1]


def column_names(data: Any, count: int) -> list[Any]:
    """The column names of a frame or a series."""
    if names.is_frame(data):
        return names.columns_of(data)
    return [getattr(frames.as_series(data), "name", None) or None] * count


def name_axes(ax: "Axes", across: Any, up: Any) -> None:
    for set_label, name in ((ax.set_xlabel, across), (ax.set_ylabel, up)):
        if name is not None:
            set_label(str(name), parse_math=False, usetex=False)
