"""DATA, whatever its format, as a source of blocks. pyarrow is loaded only for a raw log."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ctrlr.config.common import DEFAULT_SEED, ReadOptions
from ctrlr.config.encode import DataOptions, column_key
from ctrlr.config.options import as_flags, flag_of
from ctrlr.data.block import Block, FileSource, Labels, RowSpec, Source, notes
from ctrlr.data.sampling import SampledSource, StagedSource
from ctrlr.errors import DataError, UsageError, about, event_of, quoted
from ctrlr.features.encoder import Encoder
from ctrlr.features.sidecar import Sidecar, find_sidecar
from ctrlr.io.formats import TABLE_FORMATS
from ctrlr.io.formats.base import Format, SparseFormat, detect_format, is_table
from ctrlr.io.inputs import Input, Matrix, fraction_read, name_of
from ctrlr.io.tables.columns import ColumnSpec

Data = Sequence[Input] | Matrix | Any  # the last is a pyarrow Table
QID = "qid"


@dataclass
class Dataset:
    """Opened data. An encoder that is being fitted is whole once the source has been read."""

    source: Source
    encoder: Encoder | None = None
    negatives_kept: float = 1.0  # the share of non-clicks that the source delivers
    field_count: int | None = None  # where an encoder fixes it


def inputs_in(data: Data | None) -> Sequence[Input]:
    """The files, if it is not in memory."""
    return data if isinstance(data, Sequence) else ()


class _File(NamedTuple):
    input: Input
    format: type[Format]
    sidecar: Sidecar | None

    @property
    def raw(self) -> bool:
        return is_table(self.format)

    @property
    def negatives_kept(self) -> float:
        return self.sidecar.data.negatives_kept if self.sidecar else 1.0


def open_for_training(
    data: Data,
    options: DataOptions,
    needs: RowSpec,
    encoder: Encoder | None = None,
    seed: int = DEFAULT_SEED,
) -> Dataset:
    """`seed` chooses the non-clicks that are kept.

    `encoder` is that of a model being resumed: it is left as it is, and the data has a copy.
    """
    unused, log = options.encode.explicit(), notes(needs.quiet)
    if options.encode.group == QID:
        unused.pop("group", None)  # sparse rows have it
    if isinstance(data, Matrix):
        if unused:
            raise UsageError(f"{next(iter(unused))}= is for tables and raw logs, not for a matrix.")
        return sampled(_open_matrix(data, options, needs, encoder), options, needs, seed)
    files = _survey(data, options, encoder is not None or options.encode.label is not None)
    encoder = encoder or _first_encoder(files)
    if encoder is not None:
        check_options(encoder, options)
    encoded = [file for file in files if not file.raw]
    if not encoded:
        from ctrlr.features.logs import fit

        source = fit(data, options, needs, encoder, seed)
        fitted = Dataset(source, source.encoder, 1.0, len(source.encoder.fields))
        return sampled(fitted, options.replace(tidying=None), needs, seed)  # it has tidied them
    flag = "--live" if options.encode.live else options.encode.learned_flag()
    if (
        own := (encoder.options if encoder else options.encode).outcomes_flag()
        or (options.read.lookup and "--lookup")
        or (options.read.as_of and "--as-of")
    ):
        raise _not_a_log(encoded[0].input.name, own)
    if learned := encoder.transform if encoder else flag:
        raise _not_a_log(encoded[0].input.name, learned if isinstance(learned, str) else None)
    plain = next((file for file in encoded if not file.sidecar), None)
    name, title = (plain.input.name, plain.format.title) if plain else ("", "")
    if plain and encoder is not None:
        log.warning("%s has no .json beside it, so how it was encoded cannot be checked.", name)
    if encoder is None and unused:
        if any(file.raw for file in files):
            cause = f"it is {title} without a .json, so it cannot be joined to a raw log."
            raise DataError(cause, name)
        flags = ", ".join(map(flag_of, unused))
        log.warning("ignoring options for a raw log, as the data is %s: %s.", title, flags)
    return sampled(_open(files, options, needs, encoder), options, needs, seed)


def open_for_scoring(
    data: Data, options: DataOptions, needs: RowSpec, encoder: Encoder | None = None
) -> Dataset:
    """Rows for a model with this encoder: nothing is fitted, and nothing is sampled."""
    if isinstance(data, Matrix):
        return _open_matrix(data, options, needs, encoder)
    files = _survey(data, options, encoder is not None)
    if encoder is not None and all(file.raw for file in files):
        return Dataset(_open_logs(data, options, needs, encoder), encoder, 1.0, len(encoder.fields))
    opened = _open(files, options, needs, encoder)
    if opened.negatives_kept < 1 and needs.labels is not Labels.IGNORED:
        note = "%s holds only %g of its non-clicks, so each is weighted to undo the sampling."
        note = about(event_of(encoder.options.label if encoder else None), note)
        notes(needs.quiet).info(note, opened.source.name, opened.negatives_kept)
    return opened


def open_part(
    part: Input, options: DataOptions, needs: RowSpec, encoder: Encoder | None
) -> FileSource:
    """One input of data that has been opened, and so checked, as a whole."""
    [source] = _sources(_survey([part], options, encoder is not None), options, needs, encoder)
    return source


def open_format(
    source: Input, options: DataOptions, needs: RowSpec, encoder: Encoder | None
) -> Format:
    """The file as `open_part` would find it laid out, with no row read."""
    [file] = _survey([source], options, encoder is not None)
    wanted = ColumnSpec(())
    if file.raw and encoder is not None:
        from ctrlr.features.featurizer import Featurizer

        wanted = Featurizer(encoder, needs, encoder.positive_label, None).wanted
    return file.format(source, options, wanted)


def is_raw(source: Input, options: DataOptions) -> bool:
    """Whether it is a table, which needs an encoder. An empty file is none."""
    return is_table(detect_format(source, options.read.input_format))


def sampled(data: Dataset, options: DataOptions, needs: RowSpec, seed: int) -> Dataset:
    """Apply any tidying, --negatives-kept and --keep-negatives."""

    def shown(blocks: Iterator[Block]) -> Iterator[Block]:
        for block in options.tidying(blocks) if options.tidying else blocks:
            needs.observer.on_block(block)
            yield block

    sampling = options.sampling
    declared, rate = sampling.negatives_kept, sampling.keep_negatives
    if needs.labels is not Labels.BINARY and min(declared or 1, rate) < 1:
        raise UsageError("--keep-negatives and --negatives-kept need clicks and non-clicks.")
    if declared and data.negatives_kept < 1 and not math.isclose(declared, data.negatives_kept):
        raise UsageError(
            f"--negatives-kept {declared:g} contradicts the .json of {data.source.name}, by which "
            f"{data.negatives_kept:g} were kept. Leave it out: the rate is known."
        )
    before = declared or data.negatives_kept
    source: Source = StagedSource(data.source, shown)
    if rate < 1:
        source = SampledSource(source, rate, seed)
        if before < 1:
            notes(needs.quiet).info(
                "Sampling data that was sampled already: %g of non-clicks remain.", before * rate
            )
    return dataclasses.replace(data, source=source, negatives_kept=before * rate)


def check_options(encoder: Encoder, options: DataOptions) -> None:
    """An encoder that exists cannot be changed by options, though they may repeat it."""
    for name, value in options.encode.explicit().items():
        stored = getattr(encoder.options, name)
        if name == "outcomes":  # they may be globs, and are no change if none is a feature
            named = encoder.options.replace(outcomes=value).with_outcomes_among(encoder.columns)
            if _comparable(named.outcomes).isdisjoint(column_key(x.column) for x in encoder.parts):
                continue
        # A later log may write its times in another way, and still give the same features.
        if name != "time_format" and _comparable(value) != _comparable(stored):
            was = as_flags({name: stored}) if stored else f"no {flag_of(name)}"
            raise UsageError(
                f"{as_flags({name: value})} would be a different encoding: the encoder in use has "
                f"{was}. Leave the option out, or start afresh from the raw log. On --resume, "
                "--add-column, --drop-column, --add-cross and --drop-cross change the columns."
            )


def _comparable(value: Any) -> Any:
    if isinstance(value, tuple):
        return frozenset(map(_comparable, value))
    return column_key(value) if isinstance(value, str) else value


def _survey(data: Data, options: DataOptions, takes_logs: bool) -> list[_File]:
    """What each input is. A table in memory has no files."""
    advice = (
        "Convert it with `ctrlr encode`, or train on it with --label. A model scores a table only "
        "if it was trained in one of these ways."
    )
    if not isinstance(data, Sequence):
        if not takes_logs:
            raise UsageError(f"A table needs an encoder or a label. {advice}")
        return []
    named = options.read.input_format
    sidecars = [find_sidecar(each) for each in data]
    files = []
    for each, sidecar in zip(data, sidecars, strict=True):
        known = sidecar.format if sidecar and named not in TABLE_FORMATS else named
        files.append(_File(each, detect_format(each, known, takes_logs), sidecar))
        if files[-1].raw and not takes_logs and not any(sidecars):
            raise DataError(f"it looks like a table, not LibSVM rows. {advice}", each.name, 1)
    return [file for file in files if file.sidecar or file.input.size != 0] or files


def _first_encoder(files: Sequence[_File]) -> Encoder | None:
    return next((file.sidecar.encoder for file in files if file.sidecar), None)


def _open(
    files: Sequence[_File], options: DataOptions, needs: RowSpec, encoder: Encoder | None
) -> Dataset:
    _check_alike(files, needs, encoder or _first_encoder(files))
    sources = list(_sources(files, options, needs, encoder))
    for source in sources:
        source.bad_rows = sources[0].bad_rows
    fielded = all(file.raw or (file.sidecar and file.sidecar.data.fielded) for file in files)
    whole = sources[0] if len(sources) == 1 else _Chain(sources, [file.input for file in files])
    field_count = len(encoder.fields) if encoder and fielded else None
    return Dataset(whole, encoder, min(file.negatives_kept for file in files), field_count)


def _sources(
    files: Sequence[_File], options: DataOptions, needs: RowSpec, encoder: Encoder | None
) -> Iterator[FileSource]:
    """One for each run of files that are read alike."""
    reading = options.read.replace(positive_label=_label_to_apply(options, encoder))
    for sparse, run in itertools.groupby(files, lambda file: _sparse_reading(file, reading)):
        inputs = [file.input for file in run]
        if sparse is not None:
            form, own_reading = sparse
            yield form.reader(inputs, own_reading, needs, options.threads)
        elif encoder is not None:
            yield _open_logs(inputs, options, needs, encoder)
        else:
            raise DataError("it is a table, and the model has no encoder.", inputs[0].name)


def _label_to_apply(options: DataOptions, encoder: Encoder | None) -> str | None:
    """Only `encode` writes sparse rows for an encoder, and it has applied its label already."""
    label = options.read.positive_label
    return None if encoder is not None and encoder.positive_label == label else label


def _open_matrix(
    matrix: Matrix, options: DataOptions, needs: RowSpec, encoder: Encoder | None
) -> Dataset:
    from ctrlr.io.matrices import MatrixSource

    if encoder is not None and (encoder.transform or len(encoder.options.outputs) > 1):
        raise _not_a_log("the matrix")
    return Dataset(MatrixSource(matrix, needs.labels, _label_to_apply(options, encoder)), encoder)


def _open_logs(tables: Data, options: DataOptions, needs: RowSpec, encoder: Encoder) -> FileSource:
    from ctrlr.features.logs import LogSource

    return LogSource(tables, options, needs, encoder)


def _not_a_log(name: str, flag: str | None = None) -> DataError:
    subject = f"{flag} needs" if flag else "the model's learned features need"
    return DataError(f"it is encoded already, but {subject} the raw log.", name)


def _check_alike(files: Sequence[_File], needs: RowSpec, encoder: Encoder | None) -> None:
    labelled = needs.labels is not Labels.IGNORED
    for file in files:
        name, sidecar = file.input.name, file.sidecar
        if issubclass(file.format, SparseFormat):
            if encoder is not None and encoder.transform is not None:
                raise _not_a_log(name)
            carries = file.format.carries
            if lacking := [each for each in needs.columns if column_key(each) not in carries]:
                cause = f"{name} is {file.format.title}, with no column {quoted(lacking[0])}."
                advice = f"It has only {', '.join(carries)}." if carries else "Use the raw log."
                raise UsageError(f"{cause} {advice}")
            if encoder is not None and not file.format.encoded:
                cause = f"it is {file.format.title}, but the model learns from a table."
                raise DataError(f"{cause} Give it the log that these rows were made of.", name)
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


def _sparse_reading(
    file: _File, reading: ReadOptions
) -> tuple[type[SparseFormat], ReadOptions] | None:
    """How to read a file that is no raw log."""
    if not issubclass(file.format, SparseFormat):
        return None
    if file.sidecar is None:
        return file.format, reading
    return file.format, reading.replace(
        input_format=file.sidecar.format,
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
