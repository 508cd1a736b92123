"""`audit` and `explain`, which watch a calibrated model and never change it."""
