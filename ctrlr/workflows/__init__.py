"""A file for each job that joins several layers."""
