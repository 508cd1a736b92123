"""Offsets, such as an exposure or a last value: the GP models the rest, and they are put back."""
