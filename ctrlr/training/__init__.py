"""Fitting a model: the trainer, its callbacks, the solvers and the search."""
