"""The GP mathematics: tensors in, tensors out. Nothing here imports Keras."""
