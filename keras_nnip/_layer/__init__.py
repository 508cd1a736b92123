"""The layer, its state and its distribution."""
