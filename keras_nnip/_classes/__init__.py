"""A classifier's probabilities, and how sure they are."""
