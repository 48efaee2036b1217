"""The hyperparameter search: candidates trained side by side, with the clear losers pruned.

All candidates finish a round before any is pruned, so the outcome does not depend on the threads.
"""

import math
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ctrlr.errors import CtrlrError, ModelError, UsageError
from ctrlr.runtime.threads import ordered_map

Candidate = dict[str, Any]  # training options by name
Grid = dict[str, tuple[Any, ...]]

MOST_AT_ONCE = 16  # candidates in memory
CLEAR_GAIN = 1e-4  # of the loss; a smaller one does not move a pick


def rounded(number: float) -> float:
    """To three digits, so that the flag as printed is the very value used."""
    return min(max(float(f"{number:.3g}"), 1e-38), 1e30)


@dataclass(frozen=True)
class Report:
    """How a candidate stands after a round. Lower is better."""

    loss: float = math.inf
    bound: float = -math.inf  # a loss that it is unlikely ever to get below
    metrics: Mapping[str, Any] = field(default_factory=dict)
    model: Any = None  # in the last report; only the best trial's is kept


@dataclass
class Trial:
    candidate: Candidate
    status: str = "running"  # then finished, dropped or failed
    report: Report = Report()
    error: CtrlrError | None = None

    @property
    def loss(self) -> float:
        return self.report.loss


class Ladder(NamedTuple):
    """Candidates ever farther from a start, and the share of the loss that each step must gain."""

    candidates: Iterable[Candidate]
    gain: float = CLEAR_GAIN


def scaled(start: Candidate, options: Set[str], factors: Iterable[float]) -> list[Candidate]:
    return [start | {name: rounded(start[name] * by) for name in options} for by in factors]


class Search:
    """`objective` trains a candidate, and yields a report wherever it may be pruned.

    One that diverges, or would, fails with an infinite loss. None is trained twice.
    """

    def __init__(
        self,
        objective: Callable[[Candidate], Generator[Report, None, None]],
        threads: int = 1,
        on_round: Callable[[int], None] = lambda ended: None,
    ) -> None:
        self._objective, self._threads, self._on_round = objective, threads, on_round
        self._trials: dict[frozenset[tuple[str, Any]], Trial] = {}

    @classmethod
    def by_loss(cls, loss_of: Callable[[Candidate], float], threads: int = 1) -> "Search":
        """For candidates that are quick to train to their end."""

        def objective(candidate: Candidate) -> Generator[Report, None, None]:
            yield Report(loss_of(candidate))

        return cls(objective, threads)

    def run(self, candidates: Sequence[Candidate]) -> list[Trial]:
        trials = [
            self._trials.setdefault(frozenset(each.items()), Trial(each)) for each in candidates
        ]
        new = list({id(trial): trial for trial in trials if trial.status == "running"}.values())
        for first in range(0, len(new), MOST_AT_ONCE):
            self._run_side_by_side(new[first:][:MOST_AT_ONCE], trials)
        return trials

    def best(self, candidates: Sequence[Candidate]) -> Trial:
        best = min(self.run(candidates), key=lambda trial: trial.loss)
        if best.error is not None:
            raise best.error
        return best

    def first_good(self, candidates: Sequence[Candidate], slack: float = 0.005) -> Candidate:
        """The first that is nearly the best. Unlike `climb`, this gets across level stretches."""
        trials = self.run(candidates)
        least = min(trial.loss for trial in trials)
        return next(each.candidate for each in trials if each.loss <= least + slack * abs(least))

    def climb(self, start: Candidate, *ladders: Ladder) -> Candidate:
        """Follow the first ladder on which the loss falls, for as long as it does."""
        best = start
        for candidates, gain in ladders:
            for other in candidates:
                here, there = (trial.loss for trial in self.run([best, other]))
                if not (there + gain * abs(there) < here or here == math.inf):
                    break
                best = other
            if best is not start:
                break
        return best

    def climb_option(
        self,
        start: Candidate,
        name: str,
        factor: float,
        rungs: int,
        down_gain: float = CLEAR_GAIN,
        up_gain: float = CLEAR_GAIN,
    ) -> Candidate:
        """Divide an option by `factor`, or else multiply it, if the candidate has that option."""
        if name not in start:
            return start
        down, up = (
            scaled(start, {name}, (factor ** (way * rung) for rung in range(1, rungs + 1)))
            for way in (-1, 1)
        )
        return self.climb(start, Ladder(down, down_gain), Ladder(up, up_gain))

    def _run_side_by_side(self, trials: Sequence[Trial], rivals: Sequence[Trial]) -> None:
        running = [(trial, self._objective(trial.candidate)) for trial in trials]
        while running:
            threads = min(self._threads, len(running))
            for _ in ordered_map(lambda each: _advance(*each), running, threads, MOST_AT_ONCE):
                self._on_round(sum(trial.status != "running" for trial in rivals))
            least = min(trial.loss for trial in rivals)
            for trial, reports in running:
                if trial.status == "running" and trial.report.bound > least:
                    trial.status = "dropped"
                    reports.close()
            running = [(trial, reports) for trial, reports in running if trial.status == "running"]
            with_models = (trial for trial in rivals if trial.report.model is not None)
            for trial in sorted(with_models, key=lambda trial: trial.loss)[1:]:
                trial.report = Report(trial.loss, metrics=trial.report.metrics)


def _advance(trial: Trial, reports: Generator[Report, None, None]) -> None:
    try:
        trial.report = next(reports)
    except StopIteration:
        trial.status = "finished"
    except (ModelError, UsageError) as error:
        trial.status, trial.report, trial.error = "failed", Report(), error
