"""JSON Lines, parsed in compiled code."""
