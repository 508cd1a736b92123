"""What every idea builds on: rows, sizes, tuned constants and arithmetic."""
