"""Guarantees from held-out rows, and intervals that follow drift."""
