"""The perceptron's loss, max(0, −y·m): a hinge that asks for no margin."""

from ctrlr.losses.base import ClickLossSpec
from ctrlr.losses.hinge import Hinge


class PerceptronSpec(ClickLossSpec):
    function = Hinge(0.0)
    smooth = False
    surrogate = "hinge"  # its own loss is least when it learns nothing


SPEC = PerceptronSpec()
