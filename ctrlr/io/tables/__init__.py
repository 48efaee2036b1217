"""Raw logs as batches of columns."""
