"""Options as frozen dataclasses. Nothing here imports numpy, so that --help is instant."""
