"""Fast click-through-rate models on sparse data larger than memory."""

__version__ = "0.1.0"
