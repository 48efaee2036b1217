"""The Python API. Its public names are those that `ctrlr` itself exports."""

from ctrlr.api.models import Model, evaluate, fit, load
from ctrlr.api.reading import read_libsvm

__all__ = ["Model", "evaluate", "fit", "load", "read_libsvm"]
