"""Models written for other programs to score."""
