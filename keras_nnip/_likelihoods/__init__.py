"""The observation models: a module for each kind of target, and their distributions."""

from keras_nnip._likelihoods.classifier import Bernoulli, Categorical
from keras_nnip._likelihoods.gaussian import Gaussian
from keras_nnip._likelihoods.poisson import Poisson
from keras_nnip._likelihoods.protocol import Likelihood

# A likelihood's place here is its number in saved files, so a new one goes last.
LIKELIHOODS: dict[str, Likelihood] = {
    likelihood.name: likelihood
    for likelihood in (Gaussian(), Categorical(), Bernoulli(), Poisson())
}
