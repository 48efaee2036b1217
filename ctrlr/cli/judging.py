"""The commands `eval`, `compare`, `calibrate` and `check`."""

from typing import TYPE_CHECKING

import click

from ctrlr.cli.command import Args, Call, command, data_argument, output_option, report_option
from ctrlr.cli.console import table
from ctrlr.config.common import ClusterOptions, ReadOptions, Resources
from ctrlr.config.encode import DataOptions
from ctrlr.config.options import flag_of
from ctrlr.config.scoring import CalibrateOptions, CompareOptions, EvalOptions, ScoreOptions
from ctrlr.config.train import CheckOptions
from ctrlr.errors import UsageError, event_of
from ctrlr.evaluation import wording

if TYPE_CHECKING:
    from ctrlr.evaluation.evaluate import Evaluation

FAILED = 3  # the exit status
_SEGMENTS = 20
# What every command that reads labelled data for a model takes, and what it has no use for.
_READING = (ReadOptions, Resources)
_UNUSED = ("no_labels", "memory")


@command(
    "eval",
    EvalOptions,
    ScoreOptions,
    ClusterOptions,
    *_READING,
    without=_UNUSED,
    examples="""
    ctrlr eval model.ctrlr test.svm
    ctrlr eval model.ctrlr test.csv --by site --group user --report report.html
    paste labels.txt scores.txt | ctrlr eval --scores -
    ctrlr eval --scores served.csv --label click --score pctr --by site
    """,
)
@click.argument("model", required=False)
@click.argument("data", nargs=-1)
@click.option(
    "--scores",
    metavar="FILE",
    multiple=True,
    help="Judge lines of `label score [weight]`, or a table, instead of a model.",
)
@report_option
def eval_command(
    call: Call, model: str | None, data: Args, scores: Args, report: str | None
) -> None:
    """Measure a model on labelled DATA, or scores made elsewhere."""
    scoring, options = call.options(ScoreOptions), call.options(EvalOptions)
    reading = call.options(DataOptions)
    if (model is not None) if scores else not data:
        raise UsageError("Give either MODEL and DATA, or --scores FILE.")
    if not scores and (stray := scoring.explicit()):
        flag = flag_of(next(iter(stray)))
        raise UsageError(f"{flag} goes with --scores. A model knows how to read its data.")
    if (cluster := call.options(ClusterOptions)).wanted and scores:
        raise UsageError(f"--scores does not go with {cluster.flag}. Judge them on one machine.")

    from ctrlr.evaluation.evaluate import evaluate_model, evaluate_score_files
    from ctrlr.io.inputs import name_of
    from ctrlr.report.pages import check_report, features_to_show, write_eval_report

    inputs = call.inputs(scores or data)
    check_report(report, call.guard(inputs, model))
    loaded = None if model is None else call.model(model)
    if loaded is None:
        evaluation = evaluate_score_files(inputs, scoring, options, reading, call.progress)
    elif cluster.wanted:
        from ctrlr.distributed.scoring import evaluate_on_cluster

        evaluation = evaluate_on_cluster(loaded, inputs, options, reading, cluster)
    else:
        evaluation = evaluate_model(loaded, inputs, options, reading, call.progress, bool(report))
    if report:
        features = features_to_show(loaded, inputs, reading) if loaded else []
        write_eval_report(report, evaluation, name_of(inputs), loaded, model or "", features)
    call.show(describe_evaluation(evaluation, options), evaluation.metrics)


def describe_evaluation(evaluation: "Evaluation", options: EvalOptions) -> str:
    metrics = evaluation.metrics
    if "labels" not in metrics and "value" not in metrics:
        return _described(metrics, evaluation.event, options)
    labels = metrics.get("labels") or {"": metrics}
    sections = [
        f"{name}:\n" * bool(name)
        + _described(own, event_of(name) if name else evaluation.event, options)
        for name, own in labels.items()
    ]
    if "value" in metrics:
        sections.append(
            f"expected value:\n{table(wording.figure_rows(metrics['value'], ''), left=(0, 2))}"
        )
    return "\n\n".join(sections)


def _described(metrics: wording.Figures, event: str, options: EvalOptions) -> str:
    shown = wording.without_threshold(metrics) if options.threshold is None else metrics
    sections = [table(wording.figure_rows(shown, event), left=(0, 2))]
    if "confusion" in shown:
        sections.append(table(wording.confusion_table(shown, event)))
    return "\n\n".join(sections + _segment_sections(shown, event))


def _segment_sections(metrics: wording.Figures, event: str) -> list[str]:
    tables = wording.segment_tables(metrics, event, _SEGMENTS)
    return [f"{table(rows)}\n{footnote}".rstrip() for rows, footnote in tables]


@command(
    "compare",
    CompareOptions,
    ClusterOptions,
    *_READING,
    without=_UNUSED,
    examples="""
    ctrlr compare live.ctrlr next.ctrlr holdout.csv --by site --report compare.html
    ctrlr compare live.ctrlr next.ctrlr holdout.csv --max-regression 0.001 && deploy
    """,
)
@click.argument("baseline")
@click.argument("candidate")
@data_argument
@report_option
def compare_command(
    call: Call, baseline: str, candidate: str, data: Args, report: str | None
) -> int:
    """Tell whether CANDIDATE is better than BASELINE beyond noise, on the same rows."""
    from ctrlr.evaluation.compare import compare_models
    from ctrlr.io.inputs import name_of
    from ctrlr.report.pages import check_report, write_compare_report

    options, inputs = call.options(CompareOptions), call.inputs(data)
    reading, cluster = call.options(DataOptions), call.options(ClusterOptions)
    check_report(report, call.guard(inputs, baseline, candidate))
    models = call.model(baseline), call.model(candidate)
    if cluster.wanted:
        from ctrlr.distributed.scoring import compare_on_cluster

        comparison = compare_on_cluster(models, inputs, options, reading, cluster)
    else:
        comparison = compare_models(*models, inputs, options, reading, call.progress)
    if report:
        write_compare_report(report, comparison, name_of(inputs), models, (baseline, candidate))

    metrics = comparison.metrics
    sections = [table(wording.comparison_table(metrics))]
    sections += _segment_sections(metrics, models[1].event)
    for name, own in [*metrics.get("labels", {}).items()][1:]:
        sections.append(f"{name}:\n{table(wording.comparison_table(own))}")
    reasons = "\n- ".join(wording.ruling(metrics))
    call.show("\n\n".join([*sections, f"{metrics['verdict']}\n{reasons}".rstrip()]), metrics)
    return FAILED if metrics.get("failures") else 0


@command(
    "calibrate",
    CalibrateOptions,
    *_READING,
    without=_UNUSED,
    examples="""
    ctrlr calibrate model.ctrlr valid.csv -o model.ctrlr
    ctrlr calibrate svm.ctrlr valid.svm --method isotonic -o calibrated.ctrlr
    """,
)
@click.argument("model")
@data_argument
@output_option("MODEL", "Where to write the calibrated model. It may replace MODEL.")
def calibrate_command(call: Call, model: str, data: Args, output: str) -> None:
    """Fit a model's probabilities to held-out DATA."""
    from ctrlr.evaluation.calibrate import calibrate_model
    from ctrlr.persistence.container import MODEL_FILE
    from ctrlr.persistence.model_file import save_model

    inputs = call.inputs(data)
    call.guard(inputs).check(output, MODEL_FILE)
    method, reading = call.options(CalibrateOptions).method, call.options(DataOptions)
    calibrated, metrics = calibrate_model(call.model(model), inputs, method, reading, call.progress)
    save_model(calibrated, output)
    rows = [["on these rows", "before", "after"]]
    for key in ("rows", "ctr", "mean_prediction", "log_loss", "auc"):
        cells = (wording.cell(key, metrics[when][key]) for when in ("before", "after"))
        rows.append([wording.name_of(key, calibrated.event), *cells])
    call.say(f"{table(rows)}\nSaved {output} with {method} calibration.", metrics)


@command(
    "check",
    CheckOptions,
    ClusterOptions,
    *_READING,
    without=("memory",),
    examples="""
    ctrlr check live.ctrlr today.csv && ctrlr train today.csv --resume live.ctrlr -o next.ctrlr
    ctrlr check live.ctrlr 'requests/*.parquet' --unchecked campaign --report check.html
    """,
)
@click.argument("model_path", metavar="MODEL")
@data_argument
@report_option
def check_command(call: Call, model_path: str, data: Args, report: str | None) -> int:
    """Tell whether DATA is like the logs that MODEL learned from. Exit status 3 if not."""
    from ctrlr.io.inputs import name_of
    from ctrlr.report.pages import check_report, write_check_report
    from ctrlr.workflows.check import check_log

    options, inputs = call.options(CheckOptions), call.inputs(data)
    check_report(report, call.guard(inputs, model_path))
    model = call.model(model_path)
    reading, cluster = call.options(DataOptions), call.options(ClusterOptions)
    checked = check_log(model, inputs, options, reading, cluster, call.progress)
    if report:
        write_check_report(report, checked, name_of(inputs), model, model_path)

    lines = [checked.verdict, *(f"- {each.message}" for each in checked.findings)]
    if checked.notes:
        lines.append("These changed too, but the model relies little on them:")
        lines += [f"- {each.message}" for each in checked.notes]
    call.show("\n".join(lines + checked.unchecked), checked.metrics())
    return FAILED if checked.findings else 0
