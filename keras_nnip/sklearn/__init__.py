"""scikit-learn estimators that train a Keras network and calibrate its error bars."""

try:
    from sklearn.utils.validation import validate_data as _  # noqa: F401
except ImportError as error:
    raise ImportError(
        "keras_nnip.sklearn needs scikit-learn 1.6 or later. In the checkout, run: "
        'pip install ".[sklearn]"'
    ) from error

from keras_nnip.sklearn._classifier import Classifier
from keras_nnip.sklearn._regressor import Regressor

__all__ = ["Classifier", "Regressor"]
