"""Judging a model on data: evaluation, comparison, calibration and inspection."""
