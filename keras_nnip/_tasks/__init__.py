"""Regression and classification: what a calibration fits for each, and what each answers."""

from keras_nnip._likelihoods.classifier import Classifier
from keras_nnip._likelihoods.protocol import Likelihood
from keras_nnip._tasks.classification import Classification
from keras_nnip._tasks.protocol import Task
from keras_nnip._tasks.regression import Regression


def task_of(likelihood: Likelihood) -> Task:
    return Classification(likelihood) if isinstance(likelihood, Classifier) else Regression()
