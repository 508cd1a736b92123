"""`novelty()`: how unlike the training rows a row is."""
