"""How `run` splits a log. No copy of a training row may judge the model, and the last rows stand
for the future only if the log is not sorted by something else.

A long log that begins tidily is taken to be so. Training surveys most of it anyway, and if that
and the held-out parts show otherwise, the log is split again.
"""

import copy
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from ctrlr.config.encode import DataOptions
from ctrlr.config.preparing import SplitOptions
from ctrlr.config.train import FitOptions
from ctrlr.data.block import RowSpec
from ctrlr.data.windows import WINDOW_ROWS
from ctrlr.errors import DataError
from ctrlr.io.inputs import Input
from ctrlr.rules import search_flag
from ctrlr.runtime.arrays import Array
from ctrlr.runtime.progress import Observer, Progress, silent
from ctrlr.training import tidying
from ctrlr.training.tidying import LogSurvey, Verdict, surveyed

log = logging.getLogger(__name__)

Result = TypeVar("Result")


class _Untidy(Exception):
    pass


@dataclass
class PartsWatch(Observer):
    """Carries the survey of the training part on through the `held_out` ones."""

    judge: Callable[[LogSurvey], Verdict]
    needs: RowSpec
    held_out: tuple[Sequence[Input], DataOptions] = (), DataOptions()

    def on_survey(self, survey: LogSurvey, /) -> None:
        whole = surveyed(*self.held_out, self.needs, None, silent, copy.deepcopy(survey))
        if not self.judge(whole).is_tidy:
            raise _Untidy


def on_tidy_parts(
    attempt: Callable[[SplitOptions, Array | None, PartsWatch | None], Result],
    inputs: Sequence[Input],
    splitting: SplitOptions,
    fit: FitOptions,
    needs: RowSpec,
    progress: Progress,
) -> Result:
    """`attempt` splits by those options, without those copies, and trains under any watch."""

    def judge(survey: LogSurvey) -> Verdict:
        verdict = survey.verdict(reading, will_cut=True)
        return verdict._replace(disorder=None) if order_is_given else verdict

    if not fit.train.shuffle:
        return attempt(splitting, None, None)
    reading, needs = fit.data, replace(needs, whole_lines=True)
    order_is_given = splitting.time or "random" in splitting.given
    # No thread may be left reading a pipe's copy.
    alone = reading.replace(resources=reading.resources.replace(threads=1))
    survey, failure = surveyed(inputs, alone, needs, None, silent, most=WINDOW_ROWS), None
    with tidying.without_repeated_messages():
        if survey.rows > WINDOW_ROWS:
            # Training follows time from one window to the next, which a shuffle would undo.
            splitting = splitting.replace(
                shuffle=splitting.shuffle and "shuffle" in splitting.given
            )
            # With these, training sees other rows or features than a survey does.
            encode = reading.encode
            unlike = encode.counts_conflict() or encode.live or encode.group or encode.candidates
            unlike = unlike or encode.outcomes_flag() or search_flag(fit)
            if not (unlike or splitting.shuffle) and judge(survey).is_tidy:
                try:
                    return attempt(splitting, None, PartsWatch(judge, needs))
                except _Untidy:
                    log.info("The log is less tidy than its first rows, so it is split again.")
                except DataError as error:  # the log itself tells a bad row's line, or the cause
                    failure = error
            survey = surveyed(inputs, reading, needs, None, progress)
        verdict = judge(survey)
        if failure and verdict.is_tidy:
            raise failure
        copies = tidying.copies_in(inputs, reading, needs, None, verdict)
        tidying.tell(inputs, copies, verdict, "they are dealt to the parts at random")
        random = splitting.random or bool(verdict.disorder)
        return attempt(splitting.replace(random=random), copies, None)
