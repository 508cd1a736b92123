"""Matches columns and classes by their names, and checks that pandas' rows are in one order.

Names match whatever their order, letter case and spaces. An exact match comes first.
"""

import itertools
import zlib
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import narwhals.stable.v2 as nw

if TYPE_CHECKING:
    import pandas as pd

_HASH_MARK = "\0"


def is_frame(value: object) -> bool:
    """Whether it is a table of pandas, polars, Arrow or the like."""
    return hasattr(value, "columns") and hasattr(value, "shape")


def columns_of(frame: Any) -> list[Any]:
    # An Arrow table's `columns` are its values.
    return list(frame.schema.names if hasattr(type(frame), "column_names") else frame.columns)


def _hashed(name: object) -> str:
    """A hash that ignores letter case and extra spaces. A name that is a hash stays as it is."""
    if str(name).startswith(_HASH_MARK):
        return str(name)
    plain = " ".join(str(name).split()).casefold()
    return f"{_HASH_MARK}{zlib.crc32(ascii(plain).encode()):x}"


def shortened(notes: Mapping[str, Any]) -> dict[str, object]:
    """The notes' columns as hashes, for names too long to store. Hashes can still be matched."""
    return {"columns": notes.get("columns") and list(map(_hashed, notes["columns"]))}


def readable(names: Sequence[str] | None) -> Sequence[str] | None:
    """The names, or None if they were `shortened`."""
    return None if names and names[0].startswith(_HASH_MARK) else names


def matches(wanted: Iterable[object], found: Sequence[object]) -> list[list[int]]:
    """For each wanted name, the places in `found` that it may mean."""
    exact, alike = defaultdict(list), defaultdict(list)
    for place, name in enumerate(found):
        exact[str(name)].append(place)
        alike[_hashed(name)].append(place)
    return [exact[str(name)] or alike[_hashed(name)] for name in wanted]


def _are_numbered(names: Sequence[object]) -> bool:
    return all(str(name) == str(place) for place, name in enumerate(names))


def order(found: Sequence[object], known: Sequence[str], whose: str = "frame") -> list[int]:
    """The place in `found` of each known column. It raises unless they pair off one to one."""
    if list(map(str, found)) == list(known):
        return list(range(len(found)))
    places = matches(known, found)
    # pandas numbers the columns of an array, which then have no names to go by.
    nameless = not any(places) and (_are_numbered(found) or _are_numbered(known))
    if nameless and len(found) == len(known):
        return list(range(len(found)))
    taken = sorted(itertools.chain(*places))
    extra = [found[place] for place in sorted(set(range(len(found))) - set(taken))]
    if missing := [name for name, place in zip(known, places, strict=True) if not place]:
        instead = f", and has {extra[:5]} instead" * bool(extra)
        raise ValueError(
            f"The {whose} lacks the training rows' columns {readable(missing[:5]) or ''}{instead}. "
            "Add or rename them."
        )
    if len(taken) > len(known) or len(set(taken)) < len(known):
        unclear = [name for name, p in zip(known, places, strict=True) if taken.count(p[0]) > 1]
        twins = [found[place] for each in places if len(each) > 1 for place in each]
        raise ValueError(
            f"The {whose}'s columns cannot be told apart by the names {[*unclear, *twins][:5]}. "
            "Give each the name that it had in the training rows."
        )
    if extra:
        raise ValueError(f"The training rows lacked the {whose}'s columns {extra[:5]}. Drop them.")
    return [place for (place,) in places]


def orders(
    found: Mapping[int, Sequence[object]], known: Sequence[str], widths: Sequence[int] | None
) -> dict[int, list[int]]:
    """The `order` of each frame's columns, by the number of the input that takes it.

    `known` has the inputs' names one after another, and `widths` how many each has. Format 3 kept
    no widths, so there the frames' own stand in.
    """
    if widths is None:
        widths = [len(found.get(number, ())) for number in range(max(found))]
        widths += [len(known) - sum(widths)]
    starts = [0, *itertools.accumulate(widths)]
    own = {number: known[a:b] for number, (a, b) in enumerate(itertools.pairwise(starts))}
    return {i: order(names, own.get(i) or list(map(str, names))) for i, names in found.items()}


def in_order(
    found: Mapping[int, Sequence[object]], known: Sequence[str], widths: Sequence[int] | None
) -> bool:
    """Whether the frames have just the known columns, in their order. See `orders`."""
    try:
        return all(places == sorted(places) for places in orders(found, known, widths).values())
    except ValueError:
        return False


def indexes_of(values: Iterable[Any]) -> "list[pd.Index]":
    """The indexes of the values that are pandas frames or series."""
    kinds = nw.dependencies.is_pandas_dataframe, nw.dependencies.is_pandas_series
    return [value.index for value in values if any(is_kind(value) for is_kind in kinds)]


def require_one_order(indexes: "Iterable[pd.Index]") -> None:
    """Raises if two indexes would pair the rows otherwise than by position, as Keras does."""
    different: list[pd.Index] = []
    for index in indexes:
        if not any(map(index.equals, different)):
            different.append(index)
    for first, second in itertools.combinations(different, 2):
        alike = len(first) == len(second) and first.nlevels == second.nlevels
        if alike and first.isin(second).all() and second.isin(first).all():
            raise ValueError(
                "Two of these pandas objects have the same index labels in different orders, so "
                "their rows may not belong together. Align them, as in y.loc[x.index]. If they do "
                "go together by position, pass y.to_numpy()."
            )
