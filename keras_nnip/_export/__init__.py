"""Serving formats: each is written, then run against the live model, then moved into place."""
