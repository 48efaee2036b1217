"""The compiled parser and writer of LibSVM and libffm lines."""
