"""Finds the held-out rows that training, calibration or `update` has seen."""

from typing import NamedTuple

import numpy as np

from keras_nnip._conformal.nonconformity import draws
from keras_nnip._novelty.reference import Keys, Reference

_REMEDY = (
    "A guarantee needs rows that nothing else has seen. Split those off before you train, "
    "oversample or drop repeats."
)


class _Leak(NamedTuple):
    seen: Keys
    by_inputs: bool
    natural: float  # the share of the repeats that chance explains


class SeenRows:
    """Counts repeats in one pass over the held-out rows, and then tells which rows may stay."""

    def __init__(self, reference: Reference, regression: bool) -> None:
        self._sets = reference.training, reference.validation, reference.inputs
        self._regression, self._leaks = regression, list[_Leak]()
        self.counts = np.zeros((len(self._sets), 2))  # for each set: the repeats, and the judged

    def add(self, keys: np.ndarray, input_keys: np.ndarray, labelled: bool) -> None:
        # Labels come in several forms. A real target has one, and so tells a copy from a like row.
        input_keys = input_keys[:0] if labelled and self._regression else input_keys
        self.counts += list(map(Keys.repeats, self._sets, (keys, keys, input_keys)))

    def has_leak(self) -> bool:
        """Once all rows have been added. It raises if leaving some out cannot mend it."""
        excess = 0.0
        for place, (seen, (repeats, judged)) in enumerate(
            zip(self._sets, self.counts, strict=True)
        ):
            by_inputs = place == len(self._sets) - 1
            if not seen.beyond_chance(repeats, judged) or (by_inputs and self._leaks):
                continue
            if by_inputs and not self._sets[0].is_whole:
                raise ValueError(
                    "Some of the rows given to `conformalize` repeat the inputs of training rows, "
                    f"and the head cannot tell which. {_REMEDY}"
                )
            rate = float(seen.natural_rate)
            natural = min((judged - repeats) * rate / (1 - rate) / repeats, 1)
            self._leaks.append(_Leak(seen, by_inputs, natural))
            excess += (1 - natural) * repeats / judged
        if excess > 0.5:
            raise ValueError(
                f"About {min(excess, 1):.0%} of the rows given to `conformalize` repeat rows that "
                f"training, `calibrate` or `update` has seen, and not by chance. {_REMEDY}"
            )
        return bool(self._leaks)

    def kept(self, row: np.ndarray, keys: np.ndarray, input_keys: np.ndarray) -> np.ndarray:
        """Which entries stay. A sequence stays or goes whole.

        Of a large set, the head has only the least hashes. The rows with other hashes go too, which
        leaves a random sample.
        """
        _, first, place = np.unique(row, return_index=True, return_inverse=True)
        stays, luck = np.ones(len(first), bool), draws(keys[first], salt=1)
        for leak in self._leaks:
            repeats, judged = leak.seen.judge(input_keys if leak.by_inputs else keys)
            fresh, known = (np.bincount(place, each) > 0 for each in (judged & ~repeats, judged))
            stays &= fresh | (known & (luck < leak.natural))
        return stays[place]

    def warning(self, kept: float, given: float) -> str:
        """Of a leak whose rows were left out. It raises if that was all of them."""
        if not kept:
            raise ValueError(f"None of the rows given to `conformalize` is surely new. {_REMEDY}")
        unsure = not all(leak.seen.is_whole for leak in self._leaks)
        return (
            f"`conformalize` left out {given - kept:,.0f} of its {given:,.0f} rows, which repeat "
            f"rows that training, `calibrate` or `update` has seen{', or may' * unsure}. The "
            "guarantee rests on the others. For narrower intervals and sets, pass more rows that "
            "nothing else has seen."
        )
