"""Options of `synth`."""

from dataclasses import dataclass

from ctrlr.config.common import DEFAULT_SEED
from ctrlr.config.options import SEED, Options, choice, integer, option


@dataclass(frozen=True)
class SynthOptions(Options):
    GROUP = "Synthetic data"

    rows: int = option(100_000, integer(1, 10**12), "How many rows to write.")
    format: str | None = option(
        None,
        choice("libsvm", "ffm", "csv", "criteo"),
        "csv has a header and time stamps; criteo is tab-separated with neither. "
        "Default: by the extension (.ffm, .csv, .tsv), else libsvm.",
    )
    hash_bits: int = option(
        22, integer(8, 30, "B"), "In libsvm and ffm rows, indices stay below 2^B."
    )
    seed: int = option(DEFAULT_SEED, SEED, "Changes the rows, but not what makes them click.")
    truth_seed: int = option(DEFAULT_SEED, SEED, "Changes the planted effects.")
