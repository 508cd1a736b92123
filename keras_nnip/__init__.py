"""Gaussian-process error bars for an ordinary Keras 3 network."""

from keras_nnip import kernels, losses, metrics, plots
from keras_nnip._entry.attach import attach
from keras_nnip._entry.calibrate import calibrate, report, update
from keras_nnip._entry.callback import UncertaintyCallback
from keras_nnip._entry.export import export
from keras_nnip._entry.joint import joint
from keras_nnip._entry.predict import predict
from keras_nnip._layer.head import SparseGPHead

__all__ = [
    "SparseGPHead",
    "UncertaintyCallback",
    "attach",
    "calibrate",
    "export",
    "joint",
    "kernels",
    "losses",
    "metrics",
    "plots",
    "predict",
    "report",
    "update",
]
