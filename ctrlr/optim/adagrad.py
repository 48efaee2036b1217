"""AdaGrad: a rate for each weight, which falls with its squared gradients."""

from typing import NamedTuple

from ctrlr.optim.base import DescentSpec
from ctrlr.optim.state import OptimizerState, RowGradient, Step, descent_step, per_scale, rescaled
from ctrlr.runtime.jit import compiled
from ctrlr.runtime.lanes import Lanes, broadcast, decay, maximum, sqrt


@compiled
class AdaGrad(NamedTuple):
    """w ← e^(−ηλ)·(w − η·g), with η = rate / √(1 + Σ g²) for each weight (Duchi et al. 2011).

    η stands still while a feature is idle, so its decay can be applied later in one go. The factor
    is 1 − ηλ to first order but, unlike that, stays positive however large η is.

    The bias takes longer steps at first: η is 1 + boost / √(1 + Σ g²) times as large. So it is
    the bias that learns the base rate, and a row of unseen features is scored near that rate.
    """

    rate: float
    bias_boost: float
    idle_l2: float  # λ if every weight decays at every step, else 0
    touched_l2: float  # λ if only touched weights do

    def apply_lazy_decay(self, state: OptimizerState, step: Step) -> OptimizerState:
        idle = maximum(step.now - state.last_step, 0.0) * step.penalised
        unit = per_scale(state)
        amount = idle * (self.idle_l2 * self.rate) / sqrt(state.squares + 1.0) * unit * unit
        return OptimizerState(
            state.weight * decay(amount), state.squares, state.last_step, state.scale
        )

    def observe(self, state: OptimizerState, x: Lanes) -> OptimizerState:
        return rescaled(state, x)[1]

    def descend(
        self, state: OptimizerState, squared: Lanes, step: Step
    ) -> tuple[Lanes, Lanes, OptimizerState]:
        after = OptimizerState(state.weight, state.squares + squared, step.now, state.scale)
        slowing = 1.0 / sqrt(after.squares + 1.0)
        rate = self.rate * slowing * (1.0 + self.bias_boost * (1.0 - step.penalised) * slowing)
        if self.touched_l2 == 0:
            return broadcast(1.0), rate, after
        unit = per_scale(state)
        keep = decay(self.touched_l2 * step.penalised * rate * unit * unit)
        return keep, keep * rate, after

    def apply_gradient(
        self, state: OptimizerState, x: Lanes, row: RowGradient, step: Step
    ) -> OptimizerState:
        return descent_step(self, state, x, row.grad, step)


class AdaGradSpec(DescentSpec):
    def descent(self, lr: float, l2: float, lazy: bool, bias_boost: float = 0.0) -> AdaGrad:
        return AdaGrad(lr, bias_boost, l2 if lazy else 0.0, 0.0 if lazy else l2)


SPEC = AdaGradSpec()
