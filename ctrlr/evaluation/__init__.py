"""What a model does on data: predict, evaluate, compare, calibrate and explain."""
