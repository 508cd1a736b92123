"""The package's one kind of warning."""

import sys
import warnings

_LIBRARIES = ("keras", "keras_nnip", "tensorflow", "tensorflow_probability", "decorator")


class UncertaintyWarning(UserWarning):
    """A reason to distrust the error bars. To make each an error:

    >>> import warnings
    >>> with warnings.catch_warnings():
    ...     warnings.simplefilter("error", UncertaintyWarning)
    ...     summary = calibrate(calibrated_model, x, y)
    """


def warn(message: str) -> None:
    """Warns at the first line outside the libraries, so that each such line is told once."""
    frame, depth = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").split(".")[0] in _LIBRARIES:
        frame, depth = frame.f_back, depth + 1
    warnings.warn(message, UncertaintyWarning, stacklevel=depth)
