"""Calibration and prediction for one head, from rows to blocks and back. No Keras."""
