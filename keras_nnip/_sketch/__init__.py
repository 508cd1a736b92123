"""The summary of the training rows that `audit` and `explain` compare new rows with."""
