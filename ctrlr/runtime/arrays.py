"""The type of a numpy array of any shape."""

from typing import Any

import numpy as np

Array = np.ndarray[Any, np.dtype[Any]]
