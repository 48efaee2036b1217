"""What a score stands for, and the probability and log loss that follow from it."""

import enum

import numpy as np

from ctrlr.runtime.arrays import Array

# A probability of exactly 0 or 1 is moved in by this much, as in scikit-learn, to keep its log.
CLIP = float(np.finfo(np.float64).eps)


class Scale(enum.Enum):
    """Scores are ranked as they came: converting them first could round two into a tie."""

    PROBABILITY = "probability"
    LOGIT = "logit"
    MARGIN = "margin"  # an SVM's or a perceptron's: it ranks, and is no probability

    @property
    def gives_probabilities(self) -> bool:
        return self is not Scale.MARGIN

    def predictions(self, scores: Array) -> Array:
        """What a threshold is compared with: the probability, or else the margin."""
        return sigmoid(scores) if self is Scale.LOGIT else scores

    def log_losses(self, scores: Array) -> tuple[Array, Array]:
        """Each score's log loss if its row is a click, and if it is not."""
        if self is Scale.PROBABILITY:
            clipped = np.clip(scores, CLIP, 1 - CLIP)
            return -np.log(clipped), -np.log1p(-clipped)
        shared = np.log1p(np.exp(-np.abs(scores)))
        return shared + np.maximum(-scores, 0), shared + np.maximum(scores, 0)


def sigmoid(margins: Array) -> Array:
    with np.errstate(over="ignore"):
        probabilities: Array = 1 / (1 + np.exp(-margins))
    return probabilities
