"""The shapes of everything that calibration produces, known before there is any data."""

from typing import NamedTuple

import tensorflow as tf

from keras_nnip._math import spectral
from keras_nnip._math.categories import Categories
from keras_nnip._math.embedding import MAX_AXES, Embedding, embedded_width
from keras_nnip._math.evidence import Hyperparameters
from keras_nnip._math.inducing import Inducing
from keras_nnip._math.model import Features, Model, Scaling
from keras_nnip._math.noise import NoiseShape
from keras_nnip._math.posterior import Posterior
from keras_nnip._math.statistics import Statistics
from keras_nnip._math.summary import Summary


class Calibration(NamedTuple):
    model: Model
    statistics: Statistics
    summary: Summary


class Layout(NamedTuple):
    route: str  # "points" under "full", else "spectral" or "nodes"
    inputs: int
    units: int
    points: int
    outputs: int  # 1 for a classifier, whose classes share a variance
    ids: int = 0  # how many of the inputs are
    vocabulary: int = 0

    def shapes(self) -> Calibration:
        """A `Calibration` with a `TensorShape` in place of each tensor."""
        d, k, full = self.inputs - self.ids, self.outputs, self.route == "points"
        basis = self.units if self.route == "spectral" else self.points
        m, h = (self.points, self.units + 1) if full else (self.units, 1)
        width = embedded_width(d) if full else d + (self.route == "spectral")
        terms = spectral.DEGREES if self.route == "spectral" else 0

        def of(*shapes: tuple[int, ...]) -> list[tf.TensorShape]:
            return [tf.TensorShape(shape) for shape in shapes]

        categories = Categories(*of((self.ids,), (self.ids, k), (self.vocabulary,)))
        features = Features(
            Embedding(*of((d,), (d,), (d, min(d, MAX_AXES)), (width,))) if full else None,
            Inducing(*of((basis, width), (basis, m), (), (terms,))),
            *of((self.units if full else 0,), (h,), (k,), (k,), ()),
        )._replace(categories=categories if self.ids else None)
        model = Model(
            features,
            Hyperparameters(*of((k,), (k,))),
            Posterior(*of((basis, m), (h, h), (m, h), (m, k + 1), (m, k), (h, k))),
            NoiseShape(*of((basis, k), (h, k), (k,), (k,), (k,))),
            Scaling(*of((k,), (k,), (k,), (k,), (), (), (), ())),
        )
        statistics = Statistics(*of((m + h, m + h), (m + h, k), (k,), (), (self.vocabulary,)))
        summary = Summary(*of((k,), *(len(Summary._fields) - 1) * [()]))
        return Calibration(model, statistics, summary)

    def bytes_needed(self) -> int:
        """At the peak of calibration, which holds about four copies of the state."""
        shapes = tf.nest.flatten(self.shapes())
        return 4 * 8 * sum(shape.num_elements() for shape in shapes if shape is not None)
