"""From tables to features: column kinds, tokens, hashing and the encoder."""
