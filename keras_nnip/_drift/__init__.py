"""What `audit` and `explain` compare new rows with, and their tests."""
