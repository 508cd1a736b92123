"""The decisions that users make from a distribution."""


class Decisions:
    """Methods of `PredictiveNormal`."""
