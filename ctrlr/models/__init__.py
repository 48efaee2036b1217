"""A file for each model, with its spec and its compiled passes, and the parts that they share."""
