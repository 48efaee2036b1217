"""From data and the flags that were given to a whole config."""

from collections.abc import Sequence

from ctrlr.config.init import InitOptions
from ctrlr.errors import DataError, UsageError
from ctrlr.io.formats.detection import detect_format, is_table
from ctrlr.io.inputs import Input, name_of
from ctrlr.losses.base import loss_of
from ctrlr.runtime.progress import Progress, silent
from ctrlr.workflows.init.kinds import choose_decimal, choose_kinds
from ctrlr.workflows.init.ordering import choose_order
from ctrlr.workflows.init.outcome import LABEL_NAMES, choose_outcome
from ctrlr.workflows.init.profile import ColumnProfile
from ctrlr.workflows.init.proposal import Draft, Proposal
from ctrlr.workflows.init.sample import draw_sample

_GIVEN = "given as a flag"
_TIME = ("time", "time_format")  # `choose_order` writes these, whether given or not
_SHOWN = 30


def propose(inputs: Sequence[Input], options: InitOptions, progress: Progress = silent) -> Proposal:
    """Raises DataError, which names the flag to give, where the data does not tell.

    The inputs are read more than once, so a pipe must be a `Replay`.
    """
    data = options.data
    filled = next((each for each in inputs if each.head().strip()), inputs[0])
    if is_table(detect_format(filled, data.read.input_format, expect_table=True)):
        proposal: Proposal = _for_a_log(inputs, options, progress)
    else:
        proposal = Proposal(f"For {name_of(inputs)}, whose rows hold features already.")
        _add_flags(proposal, options)
    return proposal


def _add_flags(proposal: Proposal, options: InitOptions) -> None:
    data = options.data
    tables = {
        "split": (options.split,),
        "encode": (data.read, data.encode, data.sampling),
        "train": (options.train, options.run),
        "eval": (options.eval,),
    }
    for table, groups in tables.items():
        for group in groups:
            for name, value in group.explicit().items():
                if name not in _TIME:
                    proposal.add(table, name, value, _GIVEN)


def _for_a_log(inputs: Sequence[Input], options: InitOptions, progress: Progress) -> Draft:
    data, encode = options.data, options.data.encode
    encode.replace(time_format=None).check()
    sample = draw_sample(inputs, data, LABEL_NAMES, progress)
    columns = [ColumnProfile(name, cells) for name, cells in sample.columns.items()]
    headerless = bool(sample.made_up_names)
    draft = Draft(sample.name, columns, sample.total_rows, headerless, encode, options.categorical)
    rows = "the" if sample.rows == sample.total_rows else "a sample of"
    draft.heading = f"Guessed from {rows} {sample.rows:,} rows of {sample.name}."
    if headerless:
        draft.add("encode", "columns", sample.made_up_names, "the log has no header")
    _add_flags(draft, options)

    choose_decimal(draft, data.read.decimal)
    target = choose_outcome(draft, data, loss_of(options.train).labels)
    choose_order(draft, encode, options.split, target)
    if encode.time_format and not any(choice.option == "time" for choice in draft.choices):
        raise UsageError("No column holds times in that --time-format. Name one with --time.")
    choose_kinds(draft, encode, target)

    if len(draft.columns_for("label", "impressions", "weight", "drop")) == len(columns):
        dropped = [each for each in draft.choices if each.option == "drop"]
        why = "".join(f" {each.value[0]!r}: {each.reason}." for each in dropped[:5])
        raise DataError(
            f"no column is left to learn from.{why} Keep one with --categorical or --numeric.",
            draft.name,
        )
    if names := [column.name for column in draft.columns_for(None)]:
        shown = ", ".join(names[:_SHOWN]) + ", …" * (len(names) > _SHOWN)
        draft.note("encode", f"Every other column is a category: {shown}.")
    return draft
