"""ctrlr compare"""

import click

from ctrlr.cli.command import Call, command, data_argument
from ctrlr.cli.console import table
from ctrlr.cli.eval import READING, SHOWN_SEGMENTS, UNUSED, report_option
from ctrlr.config.eval import CompareOptions

NOT_BETTER = 3


@command(
    "compare",
    CompareOptions,
    *READING,
    without=UNUSED,
    examples="""
    ctrlr compare live.ctrlr next.ctrlr holdout.csv --by site --report compare.html
    ctrlr compare live.ctrlr next.ctrlr holdout.csv --require-better && deploy
    """,
)
@click.argument("baseline")
@click.argument("candidate")
@data_argument
@report_option
def main(
    call: Call, baseline: str, candidate: str, data: tuple[str, ...], report: str | None
) -> int:
    """Tell whether CANDIDATE is better than BASELINE beyond noise, on the same rows."""
    from ctrlr.analysis import wording
    from ctrlr.analysis.comparison import compare_models
    from ctrlr.dataset.inputs import find_inputs, name_of
    from ctrlr.report.pages import check_report, write_compare_report
    from ctrlr.store.model_file import load_model

    inputs = find_inputs(data)
    if report:
        check_report(report, [baseline, candidate, *(each.path for each in inputs)])
    models = load_model(baseline), load_model(candidate)
    with call.console.progress() as progress:
        comparison = compare_models(*models, inputs, call.given, progress)
    if report:
        write_compare_report(report, comparison, name_of(inputs), models, (baseline, candidate))

    figures = comparison.figures
    sections = [table(wording.comparison_table(figures))]
    if "segments" in figures:
        shown = wording.compared_segment_table(figures, SHOWN_SEGMENTS)
        sections.append(f"{table(shown)}\n{wording.footnote(figures, shown)}".rstrip())
    call.console.show("\n\n".join([*sections, figures["verdict"]]))
    call.console.json(figures)
    required = call.options(CompareOptions).require_better
    return NOT_BETTER if required and not comparison.better else 0
