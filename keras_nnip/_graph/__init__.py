"""Reads a Keras graph: where the read-out, the hidden units and the kernel's inputs are."""
