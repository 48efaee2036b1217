"""Training and scoring on a Dask cluster. docs/scale.md says how it works."""
