"""The row loop, the solvers, epochs and tuning."""
