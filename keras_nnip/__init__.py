"""Gaussian-process error bars for an ordinary Keras 3 network."""

from keras_nnip import kernels, losses, metrics, plots
from keras_nnip._api.attach import attach
from keras_nnip._api.calibrate import calibrate, report
from keras_nnip._api.callback import UncertaintyCallback
from keras_nnip._api.conformalize import conformalize
from keras_nnip._api.export import export
from keras_nnip._api.joint import joint
from keras_nnip._api.predict import predict
from keras_nnip._api.suggest import suggest
from keras_nnip._api.track import track
from keras_nnip._api.update import update
from keras_nnip._layer.distribution import PredictiveNormal
from keras_nnip._layer.head import SparseGPHead
from keras_nnip._layer.report import Report
from keras_nnip._monitoring.audit import audit
from keras_nnip._monitoring.explain import explain
from keras_nnip._monitoring.result import Audit
from keras_nnip._version import __version__ as __version__
from keras_nnip._warnings import UncertaintyWarning

__all__ = [
    "Audit",
    "PredictiveNormal",
    "Report",
    "SparseGPHead",
    "UncertaintyCallback",
    "UncertaintyWarning",
    "attach",
    "audit",
    "calibrate",
    "conformalize",
    "explain",
    "export",
    "joint",
    "kernels",
    "losses",
    "metrics",
    "plots",
    "predict",
    "report",
    "suggest",
    "track",
    "update",
]
