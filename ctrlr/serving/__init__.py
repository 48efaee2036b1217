"""The HTTP server: a supervisor that watches the model file, and workers that score."""
