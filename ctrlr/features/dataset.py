"""DATA, whatever its format, as a source of blocks. pyarrow is loaded only for a raw log."""

import dataclasses
import itertools
import logging
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from ctrlr.config.common import DEFAULT_SEED, ReadOptions
from ctrlr.config.encode import DataOptions, column_key
from ctrlr.config.options import as_flags, flag_of
from ctrlr.data.block import BadRows, Block, Labels, Needs, Source
from ctrlr.data.sampling import SampledSource
from ctrlr.errors import DataError, UsageError, quoted
from ctrlr.features.encoder import Encoder
from ctrlr.features.sidecar import Sidecar, find_sidecar
from ctrlr.io.formats.libsvm import LibsvmSource, looks_like_libsvm
from ctrlr.io.inputs import Input, Matrix, fraction_read, name_of

if TYPE_CHECKING:
    from ctrlr.features.logs import LogSource

log = logging.getLogger(__name__)

Data = Sequence[Input] | Matrix | Any  # the last is a pyarrow Table

_DELIMITED = re.compile(rb"PAR1\x15|\s*[^\n#:]*[,;|]")


@dataclass
class Dataset:
    """Opened data. An encoder that is being fitted is whole once the source has been read."""

    source: Source
    encoder: Encoder | None = None
    negatives_kept: float = 1.0  # the share of non-clicks that the source delivers
    field_count: int | None = None  # where an encoder fixes it


class _File(NamedTuple):
    input: Input
    raw: bool
    sidecar: Sidecar | None

    @property
    def negatives_kept(self) -> float:
        return self.sidecar.data.negatives_kept if self.sidecar else 1.0


def open_for_training(
    inputs: Data,
    data_options: DataOptions,
    needs: Needs,
    encoder: Encoder | None = None,
    seed: int = DEFAULT_SEED,
) -> Dataset:
    """`seed` chooses the non-clicks that are kept, and
    `encoder` is that of a model being resumed: it is left as it is, and the data has a copy."""
    if isinstance(inputs, Matrix):
        if unused := data_options.encode.explicit():
            raise UsageError(f"{next(iter(unused))}= is for tables and raw logs, not for a matrix.")
        return sampled(
            _open_matrix(inputs, data_options, needs, encoder), data_options, needs, seed
        )
    files = _survey(
        inputs, data_options, encoder is not None or data_options.encode.label is not None
    )
    encoder = encoder or next((file.sidecar.encoder for file in files if file.sidecar), None)
    if encoder is not None:
        check_options(encoder, data_options)
    if all(file.raw for file in files):
        from ctrlr.features.logs import fit

        source = fit(inputs, data_options, needs, encoder)
        return sampled(
            Dataset(source, source.encoder, 1.0, len(source.encoder.fields)),
            data_options,
            needs,
            seed,
        )
    plain = [file.input.name for file in files if not file.raw and not file.sidecar]
    if plain and encoder is not None:
        log.warning("%s has no .json beside it, so how it was encoded cannot be checked.", plain[0])
    if encoder is None and (unused := data_options.encode.explicit()):
        if any(file.raw for file in files):
            raise DataError(
                "it is LibSVM without a .json, so it cannot be joined to a raw log.", plain[0]
            )
        log.warning(
            "ignoring options for a raw log, as the data is LibSVM: %s.",
            ", ".join(map(flag_of, unused)),
        )
    return sampled(_open(files, data_options, needs, encoder), data_options, needs, seed)


def open_for_scoring(
    inputs: Data,
    data_options: DataOptions,
    needs: Needs,
    encoder: Encoder | None = None,
) -> Dataset:
    """Rows for a model with this encoder: nothing is fitted, and nothing is sampled."""
    if isinstance(inputs, Matrix):
        return _open_matrix(inputs, data_options, needs, encoder)
    files = _survey(inputs, data_options, encoder is not None)
    if encoder is not None and all(file.raw for file in files):
        return Dataset(
            _open_logs(inputs, data_options, needs, encoder), encoder, 1.0, len(encoder.fields)
        )
    data = _open(files, data_options, needs, encoder)
    if data.negatives_kept < 1 and needs.labels is not Labels.IGNORED:
        log.warning(
            "%s holds only %g of its non-clicks, so its log loss and click rate are not the log's.",
            data.source.name,
            data.negatives_kept,
        )
    return data


def open_part(
    part: Input, data_options: DataOptions, needs: Needs, encoder: Encoder | None
) -> "LibsvmSource | LogSource":
    """One input of data that has been opened, and so checked, as a whole."""
    return cast(
        "LibsvmSource | LogSource",
        _open(
            _survey([part], data_options, encoder is not None), data_options, needs, encoder
        ).source,
    )


def is_raw(each: Input, data_options: DataOptions) -> bool:
    """Whether it is read as a log wherever logs are expected."""
    return _survey([each], data_options, True)[0].raw


def sampled(data: Dataset, data_options: DataOptions, needs: Needs, seed: int) -> Dataset:
    """Apply --negatives-kept and --keep-negatives."""
    sampling = data_options.sampling
    declared, rate = sampling.negatives_kept, sampling.keep_negatives
    if needs.labels is not Labels.BINARY and min(declared or 1, rate) < 1:
        raise UsageError("--keep-negatives and --negatives-kept need clicks and non-clicks.")
    if declared and data.negatives_kept < 1 and not math.isclose(declared, data.negatives_kept):
        raise UsageError(
            f"--negatives-kept {declared:g} contradicts the .json of {data.source.name}, by which "
            f"{data.negatives_kept:g} were kept. Leave it out: the rate is known."
        )
    before = declared or data.negatives_kept
    source = data.source
    if rate < 1:
        source = SampledSource(source, rate, seed)
        if before < 1:
            log.info(
                "Sampling data that was sampled already: %g of non-clicks remain.", before * rate
            )
    return dataclasses.replace(data, source=source, negatives_kept=before * rate)


def check_options(encoder: Encoder, data_options: DataOptions) -> None:
    """An encoder that exists cannot be changed by options, though they may repeat it."""
    for name, value in data_options.encode.explicit().items():
        stored = getattr(encoder.options, name)
        # A later log may write its times in another way, and still give the same features.
        if name != "time_format" and _comparable(value) != _comparable(stored):
            was = as_flags({name: stored}) if stored else f"no {flag_of(name)}"
            raise UsageError(
                f"{as_flags({name: value})} would be a different encoding: the encoder in use has "
                f"{was}. Leave the option out, or start afresh from the raw log."
            )


def _comparable(value: Any) -> Any:
    if isinstance(value, tuple):
        return frozenset(map(_comparable, value))
    return column_key(value) if isinstance(value, str) else value


def _survey(
    inputs: Sequence[Input] | Any, data_options: DataOptions, takes_logs: bool
) -> list[_File]:
    """What each input is. A table in memory has no files."""
    advice = (
        "Convert it with `ctrlr encode`, or train on it with --label. A model scores a table only "
        "if it was trained in one of these ways."
    )
    if not isinstance(inputs, Sequence):
        if not takes_logs:
            raise UsageError(f"A table needs an encoder or a label. {advice}")
        return []
    named = data_options.read.input_format
    sidecars = [find_sidecar(each) for each in inputs]
    files = []
    for each, sidecar in zip(inputs, sidecars, strict=True):
        if named or sidecar:
            raw = named in ("csv", "tsv", "parquet")
        elif not (head := each.head()).strip():
            raw = takes_logs
        else:
            # What is in doubt goes to the reader that is expected, which can best explain it.
            signs = not looks_like_libsvm(head), _DELIMITED.match(head)
            # Without a single pair, numbers alone are a log of one column, not rows of labels.
            raw = any(signs) or b":" not in head if takes_logs else all(signs)
        if raw and not takes_logs and not any(sidecars):
            raise DataError(f"it looks like a table, not LibSVM rows. {advice}", each.name, 1)
        files.append(_File(each, raw, sidecar))
    filled = [file for file in files if file.sidecar or file.input.size != 0]
    return filled or files


def _open(
    files: Sequence[_File], data_options: DataOptions, needs: Needs, encoder: Encoder | None
) -> Dataset:
    _check_alike(files, needs, encoder)
    reading = data_options.read
    if encoder is not None and encoder.positive_label == reading.positive_label:
        # Only `encode` writes rows for this encoder, and it has applied the label already.
        reading = dataclasses.replace(reading, positive_label=None)
    threads = data_options.threads
    bad_rows = BadRows(reading.skip_bad_rows)
    sources: list[LibsvmSource | LogSource] = []
    for options, run in itertools.groupby(files, lambda file: _libsvm_options(file, reading)):
        inputs = [file.input for file in run]
        if options is not None:
            sources.append(LibsvmSource(inputs, options, needs, threads))
        elif encoder is not None:
            sources.append(_open_logs(inputs, data_options, needs, encoder))
        else:
            raise DataError("it is a table, and the model has no encoder.", inputs[0].name)
        sources[-1].bad_rows = bad_rows
    fielded = all(file.raw or (file.sidecar and file.sidecar.data.fielded) for file in files)
    return Dataset(
        sources[0] if len(sources) == 1 else _Chain(sources, [file.input for file in files]),
        encoder,
        min(file.negatives_kept for file in files),
        len(encoder.fields) if encoder and fielded else None,
    )


def _open_matrix(
    matrix: Matrix, data_options: DataOptions, needs: Needs, encoder: Encoder | None
) -> Dataset:
    from ctrlr.io.matrices import MatrixSource

    label = data_options.read.positive_label
    if encoder is not None and encoder.positive_label == label:
        label = None  # the rows that `encode` wrote have had it applied
    return Dataset(MatrixSource(matrix, needs.labels, label), encoder)


def _open_logs(
    tables: Sequence[Input] | Any, data_options: DataOptions, needs: Needs, encoder: Encoder
) -> "LogSource":
    from ctrlr.features.logs import LogSource

    return LogSource(tables, data_options, needs, encoder)


def _check_alike(files: Sequence[_File], needs: Needs, encoder: Encoder | None) -> None:
    labelled = needs.labels is not Labels.IGNORED
    encoder = encoder or next((file.sidecar.encoder for file in files if file.sidecar), None)
    for file in files:
        name, sidecar = file.input.name, file.sidecar
        if needs.columns and not file.raw:
            raise UsageError(
                f"{name} is LibSVM, with no column {quoted(needs.columns[0])}. Use the raw log."
            )
        if labelled and file.negatives_kept != files[0].negatives_kept:
            raise DataError(
                f"it holds {file.negatives_kept:g} of its non-clicks, but {files[0].input.name} "
                f"holds {files[0].negatives_kept:g}. Encode them with the same --keep-negatives.",
                name,
            )
        if sidecar is None or encoder is None:
            continue
        if labelled and not sidecar.data.labelled:
            raise DataError("it was encoded from a log without labels.", name)
        if why := encoder.difference(sidecar.encoder, needs.fields and sidecar.data.fielded):
            raise DataError(
                f"it was encoded differently from the model or the other files: {why}. Encode its "
                "log again with --encoder, or pass the log itself.",
                name,
            )


def _libsvm_options(file: _File, reading: ReadOptions) -> ReadOptions | None:
    """None for a raw log."""
    if file.sidecar is None:
        return None if file.raw else reading
    return dataclasses.replace(
        reading,
        input_format="ffm" if file.sidecar.data.fielded else "libsvm",
        weighted=file.sidecar.data.weighted,
        no_labels=False,
        # `encode` has applied its own already.
        positive_label=None if file.sidecar.encoder.positive_label else reading.positive_label,
    )


class _Chain:
    """Sources of different kinds, one after another."""

    def __init__(self, sources: Sequence[Source], inputs: Sequence[Input]) -> None:
        self.name = name_of(inputs)
        self._sources, self._inputs = sources, inputs

    def fraction_read(self) -> float | None:
        return fraction_read(self._inputs)

    def blocks(self) -> Iterator[Block]:
        for source in self._sources:
            yield from source.blocks()
