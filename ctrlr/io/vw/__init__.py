"""Vowpal Wabbit's text, parsed in compiled code."""
