"""Features that are fitted to the training rows, and made from those that the encoder gives."""
