"""The parts of `audit` and `explain`."""
