"""What the features of a model with a feed or lists are worth, by the first rows of a log.

A row's derived numbers come from other rows, so it is its entries that are shuffled, not its cells.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ctrlr.config.common import DEFAULT_SEED
from ctrlr.config.encode import DataOptions
from ctrlr.config.options import seconds_in
from ctrlr.config.scoring import EvalOptions
from ctrlr.data.block import Block, Learned
from ctrlr.data.windows import concatenated, regrouped
from ctrlr.evaluation.scores import accumulator_for
from ctrlr.features.dataset import Data, open_for_scoring
from ctrlr.features.encoder import Encoder
from ctrlr.features.learned.kernels import FIRST_POSITION
from ctrlr.features.live.derived import Derivation
from ctrlr.features.live.replay import LogReplay
from ctrlr.inference.predictor import Predictor
from ctrlr.metrics.groups import group_metrics
from ctrlr.metrics.results import Metrics, interval, settled
from ctrlr.models.trained import TrainedModel
from ctrlr.runtime.arrays import Array
from ctrlr.runtime.randomness import permutation
from ctrlr.runtime.threads import ordered_map

_SHUFFLED_ROWS = 10_000
_DELAYS = ("10m", "1h", "6h")


def derived_importance(
    model: TrainedModel, data: Data, options: DataOptions, rows: int | None = None
) -> Metrics:
    """As `column_importance` gives it, with each live feature, and the figures at longer delays."""
    encoder = model.encoder
    assert encoder is not None and encoder.derivation is not None
    needs = replace(model.needs(), fields=True, quiet=True, learned=Learned.NEVER)
    one = options.replace(resources=options.resources.replace(threads=1))  # none may read on
    block = next(regrouped(open_for_scoring(data, one, needs, encoder).source.blocks()))
    accumulator, how = accumulator_for(model, EvalOptions()), encoder.derivation

    def replayed(how: Derivation) -> Block:
        return concatenated(list(LogReplay(how, encoder.history)([block], options.resources)))

    def margins(block: Block) -> Array:
        assert encoder.transform is not None
        held = bool((block.indices >= FIRST_POSITION).any())
        return Predictor(model).block_margins(encoder.transform.apply(block, True, held), "a row")

    def losses(block: Block, margins: Array) -> Array:
        return accumulator.row_losses(block.targets, accumulator.outcomes(block.targets, margins))

    def figures(name: str, **changes: float) -> Metrics:
        found = margins(replayed(how._replace(live=how.live._replace(**changes))))  # type: ignore[arg-type]
        loss = float(np.average(losses(block, found), weights=block.targets.dense_weights))
        grouped = block.targets.groups is not None
        gauc = {"gauc": settled(group_metrics(block.targets, found))["gauc"]} if grouped else {}
        return {"delay": name, "log_loss": loss} | gauc

    chosen = np.sort(permutation(block.rows, DEFAULT_SEED)[: rows or _SHUFFLED_ROWS])
    sample = replayed(how).gather(chosen)
    before = losses(sample, margins(sample))
    shares = sample.targets.dense_weights / sample.targets.dense_weights.sum()
    metric = "log_loss" if model.gives_probabilities else model.loss.metric

    def increase(named: tuple[str, list[int]]) -> Metrics:
        rises = losses(sample, margins(_shuffled(sample, named[1]))) - before
        mean = float(shares @ rises)
        bounds = interval(mean, float(np.square(shares * (rises - mean)).sum()))
        return {"column": named[0], f"{metric}_increase": mean, "interval": bounds}

    increases = list(ordered_map(increase, _fields_by_name(encoder), options.threads))
    increases.sort(key=lambda each: -each[f"{metric}_increase"])
    found = {"rows": sample.rows, "metric": metric, metric: float(shares @ before)}
    if live := encoder.options.recent and encoder.options.live:
        later = [each for each in _DELAYS if seconds_in(each) > seconds_in(live)]
        delays = [figures(each, delay=round(seconds_in(each) * 1e6)) for each in (live, *later)]
        found["delays"] = [*delays, figures("no feed", patience=-np.inf)]
    return found | {"importance": increases}


def _fields_by_name(encoder: Encoder) -> Iterator[tuple[str, list[int]]]:
    """A number's standing in its list goes with the number."""
    names = [
        {part.column.removesuffix(":in_list") for part in each.parts} for each in encoder.fields
    ]
    for name in sorted(set().union(*names)):
        yield name, [place for place, own in enumerate(names) if name in own]


def _shuffled(block: Block, fields: list[int]) -> Block:
    assert block.fields is not None
    moves = np.isin(block.fields, fields) & (block.indices < FIRST_POSITION)
    both = concatenated([block.only_entries(~moves), block.only_entries(moves)])
    donors = block.rows + permutation(block.rows, DEFAULT_SEED)
    paired = both.gather(np.column_stack([np.arange(block.rows), donors]).reshape(-1))
    return replace(paired, offsets=paired.offsets[::2].copy(), targets=block.targets)
