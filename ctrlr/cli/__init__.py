"""The command line: the only code that uses click or tqdm, or prints."""
