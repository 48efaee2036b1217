"""--model auto, which stands for the model that a search will choose. No file ever stores it."""

from ctrlr.losses.base import LossSpec
from ctrlr.models.base import ModelSpec
from ctrlr.optim.base import DescentSpec, OptimizerSpec


class AutoSpec(ModelSpec):
    options = frozenset({"epochs"})
    searches = True
    exports_onnx = False

    def takes_loss(self, loss: LossSpec) -> bool:
        return loss.log_odds

    def takes_optimizer(self, optimizer: OptimizerSpec) -> bool:
        return isinstance(optimizer, DescentSpec)


SPEC = AutoSpec()
