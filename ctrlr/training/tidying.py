"""Learning each impression once, and in the order of time, whatever an export did to the log.

Most logs are tidy, so training takes rows as they come while a `LogSurvey` watches. If that finds
copies or a wrong order, training starts again on rearranged rows.
"""

import collections
import contextlib
import copy
import dataclasses
import functools
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, Self, TypeVar

import numpy as np

from ctrlr.config.encode import DataOptions
from ctrlr.config.train import FitOptions
from ctrlr.data.block import Block, Learned, RowSpec
from ctrlr.data.copies import Copies, KeySample
from ctrlr.data.order import Disorder, Stretches
from ctrlr.data.windows import WINDOW_ENTRIES, WINDOW_ROWS
from ctrlr.errors import DataError
from ctrlr.features.dataset import Data, inputs_in, open_for_scoring, open_for_training
from ctrlr.features.encoder import Encoder
from ctrlr.io.inputs import Recording, name_of, replayable
from ctrlr.losses.base import loss_of
from ctrlr.models.trained import TrainedModel
from ctrlr.runtime.arrays import Array
from ctrlr.runtime.progress import Observers, Progress, silent

log = logging.getLogger(__name__)

Result = TypeVar("Result")
_FEW_COPIES, _MANY_COPIES = 0.002, 0.05  # shares: too few to matter, and enough to refuse a pipe


class Verdict(NamedTuple):
    copies: Copies | None = None
    copy_share: float = 0.0
    disorder: Disorder | None = None
    timed: bool = False

    @property
    def is_tidy(self) -> bool:
        return not (self.copies or self.disorder)


class LogSurvey:
    def __init__(self) -> None:
        self._keys, self._stretches = KeySample(), Stretches()
        self._entries = 0

    @property
    def rows(self) -> int:
        return self._stretches.rows

    def watching(self, blocks: Iterable[Block]) -> Iterator[Block]:
        for block in blocks:
            self._keys.add(block)
            self._stretches.add(block)
            self._entries += len(block.indices)
            yield block

    def merge(self, later: Self) -> None:
        self._keys.merge(later._keys)
        self._stretches.merge(later._stretches)
        self._entries += later._entries

    def verdict(self, options: DataOptions, will_cut: bool) -> Verdict:
        """One window is shuffled anyway, so its order matters only where it is cut into parts."""
        stretches, copies, share = self._stretches, None, 0.0
        if not self.rows:
            return Verdict()
        if not options.sampling.keep_copies:
            copies, share = self._keys.copies(stretches.chance_twins)
        copies = copies if share > _FEW_COPIES else None
        matters = will_cut or self.rows > WINDOW_ROWS or self._entries > WINDOW_ENTRIES
        disorder = stretches.disorder() if matters else None
        return Verdict(copies, share, disorder, stretches.are_timed)


class _StartAgain(Exception):
    def __init__(self, verdict: Verdict) -> None:
        self.verdict = verdict


class Surveyor:
    """Passes a log's blocks on, and surveys them the first time."""

    def __init__(
        self, data: Data, options: FitOptions, can_restart: bool, will_cut: bool, seen_by: Observers
    ) -> None:
        self._inputs, self._options, self._can_restart = inputs_in(data), options, can_restart
        self._will_cut, self._seen_by, self._done = will_cut, seen_by, False
        self._pipes = [each for each in self._inputs if isinstance(each, Recording)]

    def __call__(self, blocks: Iterable[Block]) -> Iterator[Block]:
        if self._done:
            yield from blocks
            return
        survey, due, gave_up = LogSurvey(), float(WINDOW_ROWS), False
        for block in survey.watching(blocks):
            # An early look spares learning in vain. Only the whole log decides.
            if survey.rows >= due and self._may_start_again():
                gave_up = not self._verdict(survey).is_tidy and all(
                    x.keep_all() for x in self._pipes
                )
                due *= math.inf if gave_up else 16
            if not gave_up:
                yield block
        self.judge(survey, gave_up)

    def judge(self, survey: LogSurvey, gave_up: bool = False) -> None:
        """All rows have been read. If it `gave_up`, only some were passed on."""
        self._seen_by.on_survey(survey)
        self._done, verdict = True, self._verdict(survey)
        if verdict.is_tidy and not gave_up:
            return
        if self._may_start_again():
            raise _StartAgain(verdict)
        faults = ["some rows are copies of others"] * bool(verdict.copies)
        faults += [f"the rows are {verdict.disorder.value}"] if verdict.disorder else []
        found, name = ", and ".join(faults), _name_of(self._inputs)
        spoils = gave_up or verdict.disorder or verdict.copy_share > _MANY_COPIES
        if self._options.train.shuffle and spoils:
            raise DataError(
                f"{found}, which would spoil the model. Setting that right takes a second reading, "
                "and a pipe is kept only up to --memory and without checkpoints. Save it to a "
                "file, or give --no-shuffle to learn it as it is.",
                name,
            )
        log.warning("%s: %s. They are learned as they are.", name, found)

    def _verdict(self, survey: LogSurvey) -> Verdict:
        return survey.verdict(self._options.data, self._will_cut)

    def _may_start_again(self) -> bool:
        return self._can_restart and all(each.is_whole for each in self._pipes)


def tidily(
    attempt: Callable[[Data, DataOptions], Result],
    data: Data,
    options: FitOptions,
    encoder: Encoder | None,
    observers: Observers,
    undo: Callable[[], None] | None,
    will_cut: bool = False,
) -> Result:
    """`attempt` learns from the data by those options. It can be begun twice only with `undo`.

    `encoder` is that of a model that is resumed.
    """
    inputs, reading, shuffles = inputs_in(data), options.data, options.train.shuffle
    will_cut |= options.cluster.wanted or not shuffles
    piped, needs = any(x.size is None for x in inputs), RowSpec(loss_of(options.train).labels)
    if piped and shuffles and undo and not options.cluster.wanted:
        data = [x if x.size is not None else Recording(x, reading.resources) for x in inputs]
    with without_repeated_messages():
        if shuffles and not (undo or piped):
            survey = surveyed(data, reading, needs, encoder, observers.progress)
            observers.on_survey(survey)
            verdict = survey.verdict(reading, will_cut)
        else:
            watch = Surveyor(data, options, shuffles and undo is not None, will_cut, observers)
            try:
                return attempt(data, reading.replace(tidying=watch))
            except _StartAgain as again:
                verdict = again.verdict
            assert undo is not None
            undo()
            observers.on_restart()
            if piped:
                data = [x.replay() if isinstance(x, Recording) else x for x in inputs_in(data)]
        if verdict.is_tidy:
            return attempt(data, reading)
        from ctrlr.training.rearranging import Rearranger

        copies = copies_in(data, reading, needs, encoder, verdict)
        order = "sorted by time" if verdict.disorder is Disorder.UNTIMELY else "shuffled"
        tell(data, copies, verdict, f"they are learned {order}")
        how = copies, bool(verdict.disorder), verdict.timed
        rearranger = Rearranger(reading.resources, options.train.seed, *how)
        return attempt(data, reading.replace(tidying=rearranger))


def surveyed(
    data: Data,
    options: DataOptions,
    needs: RowSpec,
    encoder: Encoder | None,
    progress: Progress,
    start: LogSurvey | None = None,
    most: float = math.inf,
) -> LogSurvey:
    """It adds to any `start`, and stops once it has more than `most` rows."""
    survey = start or LogSurvey()
    for _ in survey.watching(plain_blocks(data, options, needs, encoder)):
        progress("reading", survey.rows, None)
        if survey.rows > most:
            break
    return survey


def copies_in(
    data: Data, options: DataOptions, needs: RowSpec, encoder: Encoder | None, verdict: Verdict
) -> Array | None:
    """A bit for each record, if there are any."""
    if verdict.copies is None:
        return None
    from ctrlr.training.rearranging import marked_copies

    blocks = plain_blocks(data, options, needs, encoder)
    return marked_copies(blocks, verdict.copies, options.resources)


def usual_copies(
    model: TrainedModel, data: Data, options: DataOptions
) -> tuple[Data, Array | None]:
    """Where a model's own logs held copies, those of the next must not judge it either."""
    if not (isinstance(data, Sequence) and any(each.had_copies for each in model.profile)):
        return data, None
    read = options.read.replace(positive_label=options.read.positive_label or model.positive_label)
    data = replayable(data, options.resources)
    how = data, options.replace(read=read), RowSpec(model.loss.labels), model.encoder
    copies = copies_in(*how, surveyed(*how, silent).verdict(options, False))
    tell(data, copies, Verdict(), "")
    return data, copies


def tell(data: Data, copies: Array | None, verdict: Verdict, remedy: str) -> None:
    """`remedy` is for the order."""
    done = []
    if copies is not None:
        count = int(np.bitwise_count(copies).sum())
        done.append(f"{count:,} rows are copies of others, so they are left out")
    if verdict.disorder:
        done.append(f"the rows are {verdict.disorder.value}, so {remedy}")
    if done:
        log.info("%s: %s.", _name_of(data), "; ".join(done))


def _name_of(data: Data) -> str:
    return name_of(inputs) if (inputs := inputs_in(data)) else "the data"


def plain_blocks(
    data: Data, options: DataOptions, needs: RowSpec, encoder: Encoder | None = None
) -> Iterator[Block]:
    """All rows, read quietly and with nothing fitted. A vocabulary would take a whole pass."""
    needs = dataclasses.replace(needs, quiet=True, identified=True, learned=Learned.NEVER)
    data = list(map(copy.copy, data)) if isinstance(data, Sequence) else data
    if encoder is not None:
        return open_for_scoring(data, options, needs, encoder).source.blocks()
    given = options.encode.given - {"one_hot", "min_count"}
    hashing = options.encode.replace(one_hot=False, min_count=1, given=given)
    options = options.replace(encode=hashing, sampling=options.sampling.replace(keep_negatives=1.0))
    return open_for_training(data, options, needs).source.blocks()


@contextlib.contextmanager
def without_repeated_messages() -> Iterator[None]:
    """A second reading would repeat the warnings of the first."""
    shown = collections.Counter[object]()

    def is_new(handler: logging.Handler, record: logging.LogRecord) -> bool:
        shown[key := (handler, record.getMessage())] += 1
        return shown[key] == 1

    with contextlib.ExitStack() as stack:
        for handler in logging.getLogger("ctrlr").handlers:
            handler.addFilter(once := functools.partial(is_new, handler))
            stack.callback(handler.removeFilter, once)
        yield
