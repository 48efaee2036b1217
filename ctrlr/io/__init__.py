"""From paths to bytes, and from bytes to tables and blocks."""
