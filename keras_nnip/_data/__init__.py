"""Gets users' data through a model, as rows."""
