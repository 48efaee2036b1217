"""Figures computed from labels and scores."""
