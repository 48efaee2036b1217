"""Racing candidate options on the first window of rows."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from typing import Any

from ctrlr.config.train import TrainOptions
from ctrlr.data.feature_map import FeatureMap
from ctrlr.data.windows import Window
from ctrlr.errors import ModelError, UsageError
from ctrlr.models.layout import Layout
from ctrlr.models.parameters import Parameters
from ctrlr.models.trained import Model
from ctrlr.runtime.threads import ordered_map
from ctrlr.training.learner import Learner, take_in
from ctrlr.training.validation import figures_on, standing, watched

Candidate = dict[str, float]

_CLEAR_GAIN = 1e-4  # of the loss; a smaller one does not move a pick
_MOST_EPOCHS = 12


def rounded(number: float) -> float:
    """To three digits, so that the flag as printed is the very value used."""
    return min(max(float(f"{number:.3g}"), 1e-38), 1e30)


class Race:
    """A candidate learns the window from scratch. With no `held_out` rows it is judged by its
    loss on the window's second half, each row scored before it is learned. With them it runs
    epochs until it stops gaining there, and is judged by its best."""

    def __init__(
        self,
        options_of: Callable[[Candidate], TrainOptions],
        window: Window,
        features: FeatureMap,
        name: str,
        threads: int,
        held_out: Sequence[Window] = (),
    ) -> None:
        self._options_of, self._window, self._features = options_of, window, features
        self._name, self._threads, self._held_out = name, threads, held_out
        self._losses: dict[tuple[float, ...], float] = {}

    def climb(
        self,
        start: Candidate,
        option: str,
        factor: float,
        rungs: int = 12,
        gain_to_lower: float = _CLEAR_GAIN,
    ) -> Candidate:
        """Divide the option by `factor`, or else multiply it, for as long as the loss falls."""
        best = start
        for direction, gain in ((-1, gain_to_lower), (1, _CLEAR_GAIN)):
            for rung in range(1, rungs + 1):
                other = {**start, option: rounded(start[option] * factor ** (direction * rung))}
                here, there = self._judge([best, other])
                diverging = here == math.inf and direction < 0
                if not (there + gain * abs(there) < here or diverging):
                    break
                best = other
            if best is not start:
                break
        return best

    def first_good(
        self, start: Candidate, options: Set[str], factors: Iterable[float]
    ) -> Candidate:
        """The options times the first factor that is nearly the best. Unlike `climb`, this gets
        across level stretches of the loss."""
        candidates = [
            {**start, **{option: rounded(start[option] * factor) for option in options}}
            for factor in factors
        ]
        losses = self._judge(candidates)
        good = min(losses) + 0.005 * abs(min(losses))
        return next(each for each, loss in zip(candidates, losses, strict=True) if loss <= good)

    def _judge(self, candidates: Sequence[Candidate]) -> list[float]:
        new = [each for each in candidates if tuple(each.values()) not in self._losses]
        trials = ordered_map(self._trial, new, min(self._threads, len(new)))
        self._losses.update(zip((tuple(each.values()) for each in new), trials, strict=True))
        return [self._losses[tuple(each.values())] for each in candidates]

    def _trial(self, candidate: Candidate) -> float:
        options = self._options_of(candidate)
        # A perceptron's own loss is least when it learns nothing, so it races as an SVM.
        if options.loss == "perceptron" and not self._held_out:
            options = dataclasses.replace(options, loss="hinge")
        model = Model(Parameters(options, Layout.of(options)), self._features)
        take_in(model, self._window, self._name)
        try:
            return self._validated(Learner(model)) if self._held_out else self._once(Learner(model))
        except (ModelError, UsageError):  # it diverged, or would
            return math.inf

    def _once(self, learner: Learner) -> float:
        rows, order = learner.begin(self._window, 0)
        half = len(order) // 2
        learner.learn(rows, order[:half])
        return learner.learn(rows, order[half:])

    def _validated(self, learner: Learner) -> float:
        model, options = learner.model, learner.model.options
        epochs: list[Mapping[str, Any]] = []
        for _ in range(min(options.epochs or _MOST_EPOCHS, _MOST_EPOCHS)):
            learner.learn(*learner.begin(self._window, 0))
            learner.finish_epoch()
            epochs.append(figures_on(model, (window.rows for window in self._held_out), 1))
            figure = watched(options, epochs[-1])
            if figure is None or not math.isfinite(figure):
                return math.inf
            if standing(options, epochs).out_of_patience:
                break
        return min(watched(options, epoch) or 0.0 for epoch in epochs)
