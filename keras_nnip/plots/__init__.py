"""Pictures of a calibrated model's error bars. They need Matplotlib, from the extra `plots`.

Each function draws on `ax`, or on a new figure, and returns the Axes.
"""

from keras_nnip.plots._curves import rejection, reliability
from keras_nnip.plots._explanation import explanation
from keras_nnip.plots._grids import band, surface

__all__ = ["band", "explanation", "rejection", "reliability", "surface"]
