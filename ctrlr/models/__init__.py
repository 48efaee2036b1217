"""Each model's forward and backward pass, and nothing else."""
