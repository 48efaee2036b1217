"""Inputs that a model is given again, as by a job that is retried, count once."""

import collections
import dataclasses
import logging
from collections.abc import Sequence

from ctrlr.config.train import FitOptions
from ctrlr.features.dataset import Data, open_for_training
from ctrlr.io.contents import Content, content_of, remainder, start_of
from ctrlr.io.inputs import Input, Replay
from ctrlr.models.base import needs_of
from ctrlr.models.trained import History, TrainedModel
from ctrlr.training.resume import asks_for_change, check_data

log = logging.getLogger(__name__)

_REMEMBERED_INPUTS = 10_000


def remember(history: History, inputs: Sequence[Input]) -> None:
    read = [each for each in inputs if each.fingerprint]
    fingerprints = [*history.inputs, *(each.fingerprint or "" for each in read)]
    history.inputs = list(dict.fromkeys(fingerprints))[-_REMEMBERED_INPUTS:]
    contents = [*history.contents, *map(content_of, read)]
    history.contents = list(dict.fromkeys(contents))[-_REMEMBERED_INPUTS:]


def may_know(model: TrainedModel, source: Input) -> bool:
    source.head()
    return start_of(source) in (start for start, *_ in model.history.contents)


def to_learn(
    model: TrainedModel, data: Data, options: FitOptions, asked: FitOptions
) -> tuple[Data | None, bool]:
    """What is left of the data, if anything, and whether that is to be a further epoch."""
    history, relabelled = model.history, options.data.read.positive_label != model.positive_label
    if not isinstance(data, Sequence) or not history.inputs or relabelled:
        return data, False
    late, as_of = model.encoder and model.encoder.options.delay, options.data.read.as_of
    if model.encoder and late and as_of:
        from ctrlr.io.tables.times import instant_of

        if instant_of(as_of, model.encoder.options.time_format) > model.encoder.arrivals.as_of:
            return data, False  # the same rows tell more by now
    known, fingerprints = collections.defaultdict(list), set(history.inputs)
    for content in map(Content._make, history.contents):
        known[content.start].append(content)
    inputs, new = list(data), list[Input]()
    for place, each in enumerate(inputs):
        each.head()
        if (alike := known[start_of(each)]) and each.size is None:
            each = inputs[place] = Replay(each, options.data.resources.temp_dir)
        if (rest := remainder(each, alike) if alike else each) is None:
            log.warning("%s: the model has already learned from this input.", each.name)
        elif late:  # its rows are known by their times
            new.append(each)
        elif rest is not each and not options.cluster.wanted:
            log.info("%s has grown since it was learned. Only its new rows are new.", each.name)
            new.append(rest)
        else:
            if each.fingerprint in fingerprints:
                log.warning(
                    "%s: it starts as an input that the model has already learned from. Its new "
                    "rows cannot be told apart, so all are learned.",
                    each.name,
                )
            new.append(each)
    if new and late:
        return inputs, False
    if new:  # a solver forgets whatever it is not given
        return (new if model.optimizer.online else inputs), False
    wanted = "epochs" in asked.train.given or asks_for_change(model, options)
    if model.checkpoint is not None or _further_epoch(model, wanted):
        return inputs, model.optimizer.online
    # Options that do not suit the model are no less of a mistake.
    needs = dataclasses.replace(needs_of(options.train), quiet=True)
    opened = open_for_training(inputs, options.data, needs, model.encoder)
    check_data(model, opened.negatives_kept, opened.encoder, opened.source.name)
    next(opened.source.blocks())
    return None, False


def _further_epoch(model: TrainedModel, wanted: bool) -> bool:
    """Whether one is wanted, and can be made."""
    transform = model.encoder and model.encoder.transform
    if model.encoder and model.encoder.options.delay:
        log.info("With --delay, a row counts again only for what a later --as-of tells.")
    elif transform and (transform.counts.counters or len(transform.trees)):
        log.info("No row is learned twice: the model's counts or trees hold its label by now.")
    elif not model.optimizer.single_pass:
        if wanted:
            log.info("This is a further epoch over the same rows.")
            return True
        log.info("It counts once. For a further epoch, give --epochs.")
    return False
