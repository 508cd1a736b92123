"""Where JAX and PyTorch need a head's plain output, a tag on it leads back to the error bars."""

import math
from typing import Any

import keras
import tensorflow as tf

from keras_nnip import _private
from keras_nnip._backend import backend
from keras_nnip._graph.reading import Signals
from keras_nnip._layer.distribution import PredictiveNormal
from keras_nnip._layer.evaluation import Evaluation
from keras_nnip._layer.status import Freshness, Status


class PlainCall:
    """A call of a head that returns no distribution."""

    def __init__(self, freshness: Freshness, signals: Signals) -> None:
        self.freshness, self.signals = freshness, signals
        self._stddev: object = None

    def output(self) -> object:
        """The network's output, tagged with this call."""
        # A copy, since a tensor that held itself would keep its memory until a garbage collection.
        output = keras.ops.copy(self.freshness.view.picked(self.signals.output))
        return _private.tagged(output, self)

    @staticmethod
    def behind(output: object) -> "PlainCall | None":
        return _private.tag_of(output)

    def stddev(self, model: keras.Model, like: Any) -> object:
        """The sd as a native tensor shaped `like` that, inside a step of the model's `evaluate`.

        It is NaN without error bars. A compiled step looks the state up each time that it runs.
        """
        freshness = self.freshness

        def function(signals: Signals) -> tf.Tensor:
            if (snapshot := freshness.evaluated(model)) is None or snapshot.setup is None:
                return tf.fill(like.shape, math.nan)
            reading = freshness.view.read(signals, snapshot.setup.likelihood)
            call = Evaluation(
                freshness, snapshot.setup, reading, [], status=Status.READY, snapshot=snapshot
            )
            return PredictiveNormal._of(call).stddev()

        if self._stddev is None:
            freshness.note_scoring([model])
            self._stddev = backend.from_step(function, like, self.signals)
        return self._stddev
