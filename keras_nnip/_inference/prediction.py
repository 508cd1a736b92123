"""All that is computed for each row, in parts. The later ones build on the first GP's."""

import tensorflow as tf

from keras_nnip._core.arithmetic import Arithmetic
from keras_nnip._core.layout import Blocks
from keras_nnip._core.linalg import cast
from keras_nnip._core.rounding import least_sd
from keras_nnip._core.rows import Query, without_offsets
from keras_nnip._gp.problem import Setup
from keras_nnip._gp.process import Moments
from keras_nnip._inference import offsets
from keras_nnip._novelty.fit import novelty

Part = dict[str, tf.Tensor]  # each [N, K] or [N, 1]
# What a distribution keeps.
PARTS = ("normal", "novelty", "predictive")
VARIANCES = ("epistemic", "noise")
CLASS_MOMENTS = (*VARIANCES, "function", "temperature")
# The blocks that the parts may read.
ROW_BLOCKS = ("process", "novelty", "predictive", "exposure", "counts")


def compute(
    part: str, setup: Setup, blocks: Blocks, arithmetic: Arithmetic, rows: Query, gp: Part
) -> Part:
    """The part "gp", "novelty" or "predictive", in the rows' dtype.

    `blocks` must be in the arithmetic's. "predictive" also has the Normal's moments, which are
    made from it. A classifier's "logits" leaves those out.
    """
    dtype, mean = rows.mean.dtype, rows.mean
    rows, gp = cast((rows, gp), arithmetic.dtype)
    with arithmetic.in_use():
        if part == "gp":
            found = blocks["process"].moments(setup.family, without_offsets(rows))._asdict()
        elif part == "novelty":
            found = {"novelty": novelty(setup, blocks, rows, Moments(**gp))}
        else:
            answers = offsets.answers(setup, blocks, rows, Moments(**gp))
            kept: tuple[str, ...] = CLASS_MOMENTS if setup.likelihood.takes_logits else VARIANCES
            kept = () if part == "logits" else kept
            found = answers.parameters | {name: getattr(answers.normal, name) for name in kept}
    found = cast(found, dtype)
    if "scale" in found:
        # No error bar is finer than the rounding of its centre, which a calibration does not see.
        found["epistemic"] = tf.maximum(found["epistemic"], tf.square(least_sd(mean)))
        found["scale"] = tf.maximum(found["scale"], least_sd(found["loc"]))
    return found
