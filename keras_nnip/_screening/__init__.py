"""What calibration sets aside before it starts: wild values, and copies of rows."""
