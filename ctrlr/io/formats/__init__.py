"""A file for each format that DATA can have."""
