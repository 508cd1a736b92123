"""All that is computed for each row, in three parts. The later two build on the first."""

import tensorflow as tf

from keras_nnip._core.arithmetic import Arithmetic
from keras_nnip._core.layout import Blocks
from keras_nnip._core.linalg import cast
from keras_nnip._core.rounding import least_sd
from keras_nnip._core.rows import Query
from keras_nnip._gp.problem import Setup
from keras_nnip._gp.process import Moments
from keras_nnip._inference import offsets
from keras_nnip._novelty.fit import novelty

Part = dict[str, tf.Tensor]  # each [N, K] or [N, 1]
PARTS = ("normal", "novelty", "predictive")
# The blocks that the parts may read.
ROW_BLOCKS = ("process", "novelty", "predictive", "exposure", "counts")


def compute(
    part: str, setup: Setup, blocks: Blocks, arithmetic: Arithmetic, rows: Query, normal: Part
) -> Part:
    """One part, in the rows' dtype. `blocks` must be in the arithmetic's."""
    dtype, mean = rows.mean.dtype, rows.mean
    rows, normal = cast((rows, normal), arithmetic.dtype)
    with arithmetic.in_use():
        if part == "normal":
            found = offsets.moments(setup, blocks, rows)._asdict()
        elif part == "novelty":
            found = {"novelty": novelty(setup, blocks, rows, Moments(**normal))}
        elif rows.offsets is not None:
            found = offsets.parameters(setup, blocks, rows)
        else:
            found = setup.likelihood.parameters(setup, blocks, rows, Moments(**normal))
    found = cast(found, dtype)
    # No error bar is finer than the rounding of its centre, which a calibration does not see.
    if part == "normal" and not setup.likelihood.takes_logits:
        found["epistemic"] = tf.maximum(found["epistemic"], tf.square(least_sd(mean)))
    elif "scale" in found:
        found["scale"] = tf.maximum(found["scale"], least_sd(found["loc"]))
    return found
