"""A file for each loss: its compiled formula and its spec."""
