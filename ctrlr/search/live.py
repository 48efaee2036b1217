"""What --live and --group leave open: whether groups are lists, and which columns to follow.

Each column and pair is screened by how much of what a linear model leaves unexplained its live
features explain. The best is then tried in earnest, and stays if the held-out rows clearly gain.
"""

import itertools
import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ctrlr.config.encode import DataOptions, EncodeOptions, column_key
from ctrlr.config.options import as_flags
from ctrlr.config.train import FitOptions, TrainOptions
from ctrlr.data.block import Block, Learned, RowSpec
from ctrlr.data.sampling import reweighted
from ctrlr.data.windows import WINDOW_ROWS, concatenated, regrouped, with_entries
from ctrlr.errors import quoted
from ctrlr.features.dataset import Data, open_for_scoring
from ctrlr.features.encoder import Encoder
from ctrlr.features.fields import CATEGORY, TAGS, live_names
from ctrlr.features.learned.transform import category_fields, keys_and_numbers
from ctrlr.features.live.counters import KEYS, TIME, Counters
from ctrlr.features.live.derived import DERIVED_INDEX, Derivation
from ctrlr.features.live.replay import EVENT, IDENTITY, NUMBER, TURN, records_of, replay_records
from ctrlr.inference.predictor import Predictor
from ctrlr.metrics.results import log_losses, sigmoid
from ctrlr.models.trained import TrainedModel
from ctrlr.runtime.arrays import GOLDEN, Array
from ctrlr.runtime.progress import Progress
from ctrlr.runtime.threads import ordered_map
from ctrlr.search.auto import beats, try_out
from ctrlr.search.splits import SearchSample, are_logs, draw_sample
from ctrlr.training.tidying import plain_blocks

log = logging.getLogger(__name__)

Followed = tuple[str, ...]  # a column or a pair

_MOST_COLUMNS, _MOST_PAIRED, _MOST_TRIALS, _MOST_MISSES = 12, 5, 6, 2
_LEAST_SHARE, _MUCH = 5e-4, 0.01  # of the loss: to be tried, and to be told of
_MINUTE = 60 * 10**6


def settled(
    data: Data, valid: Data | None, options: FitOptions, progress: Progress
) -> EncodeOptions:
    """The encoding of a new model, with what was left open decided. The data is read for that."""
    encode = options.data.encode
    if not (encode.label and are_logs(data, valid, options.data)):
        return encode
    are_requests = False
    if (encode.group or encode.candidates) and not encode.counts_conflict():
        are_requests, are_lists = _kind_of_groups(data, options.data)
        encode = encode.replace(lists=are_lists or None) if encode.lists is None else encode
    if encode.lists:  # numbers keep their size, to be set against the others of the list
        encode = encode.replace(quantiles=tuple(dict.fromkeys(encode.quantiles + encode.numeric)))
    named = map(column_key, (*encode.named(), *encode.left_out))
    if encode.group and are_requests and column_key(encode.group) not in named:
        log.info("%s names one request, so it is no feature.", quoted(encode.group))
        encode = encode.replace(drop=(*encode.drop, encode.group))
    if encode.live and not encode.recent:
        options = options.replace(data=options.data.replace(encode=encode))
        sample = draw_sample(data, valid, options, progress)
        encode = encode.replace(recent=_chosen(sample, encode, options, progress))
        if encode.recent:
            log.info("Following %s", as_flags({"recent": encode.recent}))
        else:
            log.info("No live feature pays on the held-out rows, so the model needs no feed.")
    return encode


def _kind_of_groups(data: Data, options: DataOptions) -> tuple[bool, bool]:
    """Whether no value comes again later, and whether they are lists. A user's rows of one hour
    are none: their number would tell of the future."""
    encode = options.encode
    first = next(regrouped(plain_blocks(data, options, RowSpec()))).targets
    if encode.candidates or first.times is None or first.groups is None:
        return encode.group_is_request, encode.group_is_request or bool(encode.candidates)
    _, starts, places = np.unique(first.groups, return_index=True, return_inverse=True)
    recurs = np.mean(np.abs(first.times - first.times[starts[places]]) > 60 * _MINUTE) > 0.05
    if encode.group_is_request and not recurs:
        return True, True
    sizes = np.unique(first.groups + first.times.view(np.uint64) * GOLDEN, return_counts=True)[1]
    is_exact = (first.times % _MINUTE).any()
    return False, bool(is_exact and np.count_nonzero(sizes == 1) < sizes.sum() / 2)


class _Screen:
    """The live features of a block's rows, from its own events."""

    def __init__(self, encoder: Encoder, block: Block, delay: str, judged: int) -> None:
        """The last rows are `judged`."""
        self._encoder, self._options = encoder, encoder.options.replace(live=delay, lists=None)
        self._field_keys = keys_and_numbers(block, len(encoder.fields))[0]
        self._first, self._rows = block.rows - judged, block.rows
        places = category_fields(encoder.column_fields)
        values = {
            name: len(np.unique(self._field_keys[-WINDOW_ROWS:, place]))
            for name, place in places.items()
            if encoder.fields[place].parts[0].kind in (CATEGORY, TAGS)
        }
        recurring = [x for x in values if 2 < values[x] < 0.9 * min(block.rows, WINDOW_ROWS)]
        self.columns = sorted(recurring, key=values.__getitem__, reverse=True)[:_MOST_COLUMNS]
        records = (
            records_of(self._derivation(self.columns[:1]), block)
            if self.columns
            else np.empty((0, EVENT), int)
        )
        self._records = records.take(np.argsort(records[:, TURN], kind="stable"), axis=0)

    def _derivation(self, names: Sequence[str]) -> Derivation:
        return Derivation.of(self._options.replace(recent=(tuple(names),)), self._encoder.fields)

    def numbers(self, names: Followed, first: int = 0) -> Array:
        """For the rows from that one on."""
        how, records = self._derivation(names), self._records
        records = records.compress(
            (records[:, TURN] & 1 == 0) | (records[:, NUMBER] >= first), axis=0
        )
        keys = how._replace(telling=how.telling[:0]).keys_and_identities(
            self._field_keys, np.zeros(self._rows, np.uint64)
        )[0]
        records[:, EVENT + KEYS], records[:, IDENTITY] = keys[records[:, NUMBER], 0], 0
        found = np.full((self._rows - first, how.live_count), np.nan, np.float32)
        state = Counters.new(size=2 << min(self._rows.bit_length(), 18))
        replay_records(
            state, how.live, records, records[:, EVENT + TIME].max(), np.empty(3), found, 0
        )
        return found[np.argsort(records[records[:, TURN] & 1 > 0, NUMBER])]

    def judged(self, candidates: Sequence[Followed], threads: int) -> dict[Followed, Array]:
        found = ordered_map(lambda names: self.numbers(names, self._first), candidates, threads)
        return dict(zip(candidates, found, strict=True))


def _gain(numbers: Array, margins: Array, clicked: Array, weights: Array) -> float:
    """The share of the loss that a Newton step on these would save, beyond a recalibration and
    beyond chance."""
    chances = sigmoid(margins)
    inputs = np.column_stack([np.ones(len(margins)), margins, np.nan_to_num(numbers)])
    slope = inputs.T @ (weights * (clicked - chances))
    curvature = (inputs.T * (weights * chances * (1 - chances))) @ inputs + 1e-3 * np.eye(
        len(slope)
    )
    both, alone = (slope[:n] @ np.linalg.solve(curvature[:n, :n], slope[:n]) for n in (None, 2))
    loss = weights @ log_losses(clicked, margins)
    return float((both - alone - 3 * numbers.shape[1]) / 2 / loss)


def _chosen(
    sample: SearchSample, encode: EncodeOptions, options: FitOptions, progress: Progress
) -> tuple[Followed, ...]:
    if not sample.can_judge or sample.encoder is None:
        return ()
    train, threads = TrainOptions(seed=options.train.seed, epochs=1), options.data.threads
    rates = np.array([sample.negatives_kept, 1.0])
    whole = concatenated([reweighted(sample.train, rates), reweighted(sample.valid, np.ones(2))])
    screen = _Screen(sample.encoder, whole, encode.live or "", sample.valid.rows)
    best, singles = try_out(sample, train, encode, threads), [(name,) for name in screen.columns]

    def gain(names: Followed) -> float:
        return _gain(found[names], best.report.margins, *sample.held)

    found = screen.judged(singles, threads)
    pairs = [*itertools.combinations(screen.columns[:_MOST_PAIRED], 2)]
    found |= screen.judged(pairs, threads)
    misses = 0
    for number in range(_MOST_TRIALS):
        progress("searching", number * sample.train.rows, None)
        names = max(found, key=gain, default=())
        if not names or gain(names) < _LEAST_SHARE or misses == _MOST_MISSES:
            break
        del found[names]
        wider = _following(sample, names, screen.numbers(names))
        assert wider.encoder is not None
        trial = try_out(wider, train, encode.replace(recent=wider.encoder.options.recent), threads)
        within = sample.grouped("gauc")
        # A user's own rate may gain overall, and yet spoil the order of that user's rows.
        if beats(trial, best, sample.held, 2.0) and not (
            within and beats(best, trial, within, 0.0)
        ):
            sample, best = wider, trial
        else:
            misses += 1
    return best.candidate.encode.recent


def _following(sample: SearchSample, names: Followed, numbers: Array) -> SearchSample:
    """Lists may have lost rows to the sampling, so these are not set against them."""
    assert sample.encoder is not None
    options = sample.encoder.options
    encoder = replace(sample.encoder, options=options.replace(recent=(*options.recent, names)))
    fields = [encoder.field_names.index(name) for name in live_names([names])]
    train, valid = (
        with_entries(block, DERIVED_INDEX, fields, own)
        for block, own in zip(
            (sample.train, sample.valid), np.split(numbers, [sample.train.rows]), strict=True
        )
    )
    return replace(sample, encoder=encoder, train=train, valid=valid)


def tell_worth_of_a_feed(model: TrainedModel, data: Data, options: DataOptions) -> None:
    """If it is much, by the first of these held-out rows."""
    encoder = model.encoder
    if (
        not (encoder and encoder.options.time and model.loss.log_odds)
        or encoder.options.live
        or 0 in encoder.options.delays
        or encoder.options.counts_conflict()
    ):
        return
    needs = replace(
        model.needs(), fields=True, identified=True, quiet=True, learned=Learned.NOT_YET
    )
    options = options.replace(resources=options.resources.replace(threads=1))  # none may read on
    block = next(regrouped(open_for_scoring(data, options, needs, encoder).source.blocks()))
    if not 0 < block.targets.clicked.mean() < 1:
        return
    screen = _Screen(encoder, block, "1m", block.rows)
    final = encoder.transform.apply(block, True, True) if encoder.transform else block
    margins = Predictor(model).block_margins(final, "the test part")
    weights = block.targets.dense_weights
    found = screen.judged([(name,) for name in screen.columns], 1)
    gains = {
        name: _gain(x, margins, block.targets.clicked, weights) for (name,), x in found.items()
    }
    if gains and gains[name := max(gains, key=gains.__getitem__)] > _MUCH:
        log.info(
            "If events can reach the server within a minute, add --live 1m. What has just happened "
            f"to each {quoted(name)} would lower the log loss by about {gains[name]:.0%}."
        )
