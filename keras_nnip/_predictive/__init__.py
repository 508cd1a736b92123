"""`predictive()`: the best distribution of the target that we can give."""
