"""`init`: a config for a log, guessed from a sample of its rows."""
