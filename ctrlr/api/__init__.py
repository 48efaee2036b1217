"""The Python API. Its public names are those that `ctrlr` itself exports."""
