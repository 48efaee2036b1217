"""`synth`: synthetic click data with a known truth."""
