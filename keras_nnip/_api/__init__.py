"""Entry points: what users call on a whole model."""
