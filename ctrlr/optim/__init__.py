"""A file for each optimizer, and what they share: their state, and the search for settings."""
