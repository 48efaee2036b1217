"""DATA, whatever its format, as a source of blocks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ctrlr.config.common import ReadOptions, Resources
from ctrlr.config.options import build, select
from ctrlr.dataset.block import Needs, Source
from ctrlr.dataset.inputs import Input
from ctrlr.dataset.libsvm import LibsvmSource


@dataclass
class Data:
    """Opened data. An encoder that is being fitted is whole once the source has been read."""

    source: Source
    encoder: Any = None
    negatives_kept: float = 1.0  # the share of non-clicks that the source delivers
    field_count: int | None = None  # where an encoder fixes it


def open_for_training(
    inputs: Sequence[Input], given: Mapping[str, Any], needs: Needs, encoder: Any = None
) -> Data:
    """`given` holds the user's options by name; `encoder` is that of a model being resumed."""
    return open_for_scoring(inputs, given, needs, encoder)


def open_for_scoring(
    inputs: Sequence[Input], given: Mapping[str, Any], needs: Needs, encoder: Any = None
) -> Data:
    """Rows for a model with this encoder: nothing is fitted, and nothing is sampled."""
    reading = build(ReadOptions, select(ReadOptions, given))
    threads = build(Resources, select(Resources, given)).thread_count
    return Data(LibsvmSource(inputs, reading, needs, threads), encoder)
