"""The sparse Gaussian process behind the Normal that `model(x)` returns."""
