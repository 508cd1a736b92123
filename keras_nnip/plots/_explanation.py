"""`explanation`."""

import numbers
from collections import Counter
from typing import TYPE_CHECKING

import keras
import numpy as np

from keras_nnip._data.models import ready_heads
from keras_nnip._data.new_rows import new_rows
from keras_nnip._data.streams import is_stream
from keras_nnip._layer.checks import check_count
from keras_nnip._monitoring.explain import explain
from keras_nnip._monitoring.names import leaves_of
from keras_nnip.plots import _arguments as checked

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def _one_row(x: object, row: int) -> object:
    leaves = [] if is_stream(x) else keras.tree.flatten(x)
    if not leaves or not all(getattr(leaf, "shape", ()) for leaf in leaves):
        raise TypeError("x must be an array, a frame, or a dict or list of them. Convert it.")
    rows = leaves[0].shape[0]
    if not isinstance(row, numbers.Integral) or not -rows <= int(row) < rows:
        raise ValueError(f"`row` must be the position of one of x's {rows:,} rows. Got {row!r}.")
    at = int(row) % rows
    return keras.tree.map_structure(
        lambda leaf: (leaf.iloc if hasattr(leaf, "iloc") else leaf)[at : at + 1], x
    )


def _is_image(shape: tuple[int, ...]) -> bool:
    """A row with two axes counts as an image only if it is square. Otherwise it is a series."""
    return len(shape) == 3 or (len(shape) == 2 and shape[0] == shape[1] > 1)


def _draw_image(ax: "Axes", image: np.ndarray, shares: np.ndarray) -> None:
    grey, heat = (np.atleast_3d(values).sum(2) for values in (image, shares))
    ax.imshow(grey, cmap="gray")
    drawn = ax.imshow(heat, cmap="autumn_r", vmin=0, alpha=0.9 * np.sqrt(heat / heat.max()))
    ax.figure.colorbar(drawn, ax=ax, label="share in why the image is unusual")
    ax.set(xticks=[], yticks=[])


def explanation(
    model: keras.Model, x: object, row: int = 0, *, top: int = 10, ax: "Axes | None" = None
) -> "Axes":
    """`explain` for one row: bars for the columns with the largest shares, or a map on an image.

    Args:
        model: A calibrated model with one head.
        x: Rows, as arrays or frames.
        row: The position of the one to explain.
        top: The most bars to draw.
        ax: Where to draw.

    >>> ax = plots.explanation(calibrated_model, x + [0, 0, 9])
    >>> ax.get_yticklabels()[0].get_text()
    '2'
    """
    if len(ready_heads(model)) > 1:
        raise ValueError(
            "A plot needs a model with one head. Make one for the output that you want: "
            "keras.Model(model.input, head.output)."
        )
    count, x = check_count("top", top), _one_row(x, row)
    inputs = new_rows(model, (x, None, None)).inputs
    shares = keras.tree.map_structure(np.asarray, explain(model, inputs))
    leaves = leaves_of(model, x, shares)
    ax = checked.axes(ax)
    given, values = keras.tree.flatten(inputs), keras.tree.flatten(shares)
    if len(leaves) == 1 and _is_image(leaves[0].shape) and given[0].shape == values[0].shape:
        _draw_image(ax, np.asarray(given[0], float)[0], values[0][0])
        return ax
    totals = Counter[object]()
    for leaf, share in zip(leaves, values, strict=True):
        for number, value in enumerate(share.ravel().tolist()):
            totals[leaf.name_of(number)] += value
    names, lengths = zip(*totals.most_common(count), strict=True)
    ax.barh(range(len(names)), lengths)
    labels = ["x" if name is None else str(name) for name in names]
    ax.set_yticks(range(len(names)), labels, parse_math=False, usetex=False)
    ax.set(xlabel="share in why the row is unusual", xlim=(0, 1), ylim=(len(names) - 0.5, -0.5))
    return ax
