"""Counts."""

from keras_nnip._likelihoods.gaussian import Gaussian


class Poisson(Gaussian):
    name = "poisson"
