"""The saved format: today's blocks, the arrays of each release, and the way from those to it."""
