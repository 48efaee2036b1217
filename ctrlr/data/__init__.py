"""Sparse rows in memory: blocks, the feature map, windows and the spool."""
