"""Metrics computed from labels and scores."""
