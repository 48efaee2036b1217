"""An evaluation, a comparison, a check or a backtest as one HTML file that needs no network.

A report is sent around, so it names files without the writer's folders.
"""

from collections.abc import Mapping, Sequence
from os.path import basename
from typing import Any

from ctrlr import __version__
from ctrlr.config.encode import DataOptions
from ctrlr.data.profile import ColumnSummary, past_of, shift_between, usual_unseen
from ctrlr.errors import UsageError, about, import_extra, masked
from ctrlr.evaluation import wording
from ctrlr.evaluation.compare import ROLES, Comparison
from ctrlr.evaluation.evaluate import Evaluation
from ctrlr.evaluation.inspect import describe_model, model_facts, strongest_weights
from ctrlr.evaluation.wording import periods
from ctrlr.features.dataset import is_raw
from ctrlr.io.inputs import Input
from ctrlr.metrics.results import Metrics
from ctrlr.models.trained import TrainedModel
from ctrlr.monitoring.drift import CheckResult, span_of
from ctrlr.runtime.files import atomic_output
from ctrlr.runtime.outputs import Guard, OutputKind, head_of

_SEGMENTS, _FEATURES, _CARDS = 50, 20, 4
_COLUMNS, _VALUES = 100, 3  # of a check
REPORT_FILE = OutputKind(
    "a report", lambda path: b"<footer>Made by ctrlr " in head_of(path, 64 << 20)[-1000:]
)


def require_libraries() -> None:
    """Raises MissingExtraError, with the command that installs them."""
    for module in ("jinja2", "matplotlib"):
        import_extra(module, "report", "The HTML report")


def check_report(path: str | None, guard: Guard) -> None:
    """Refuse, before any work, a report that could not be written."""
    if path == "-":
        raise UsageError("--report needs a file: the figures go to standard output.")
    if path:
        require_libraries()
        guard.check(path, REPORT_FILE)


def features_to_show(
    model: TrainedModel, inputs: Sequence[Input], options: DataOptions
) -> list[tuple[str, float]]:
    """A hashed model's names come from the inputs, if those are logs that can be read again."""
    logs = [each for each in inputs if model.encoder and each.size and is_raw(each, options)]
    strongest = strongest_weights(model, _FEATURES, logs or None, options, thorough=False)
    return [(wording.feature_name(each), each["weight"]) for each in strongest]


def write_eval_report(
    path: str,
    evaluation: Evaluation,
    data_name: str,
    model: TrainedModel | None = None,
    model_name: str = "",
    features: Sequence[tuple[str, float]] = (),
) -> None:
    """`features` are the model's strongest, as (name, weight)."""
    from ctrlr.report import charts

    figures, event = evaluation.metrics, evaluation.event
    epochs = model.history.epochs if model else ()
    series = charts.Series("", charts.BLUE, figures, evaluation.accumulator.curves(), epochs)
    subject = f"{basename(model_name)} on" if model else "Scores in"
    longest = max((abs(weight) for _, weight in features), default=0) or 1
    bars = [(wording.shortened(name, 60), f"{x:+,.4f}", x / longest) for name, x in features]
    _render(
        path,
        "eval.html",
        {"Model": model} if model else {},
        title=f"{subject} {basename(data_name)}",
        subtitle=about(event, _size(figures)),
        cards=_cards(figures, event),
        charts=charts.draw([series]),
        segments=wording.segment_tables(figures, event, _SEGMENTS, intervals=True),
        importance=evaluation.importance and _importance_bars(evaluation.importance),
        features=bars,
        figures=wording.figure_rows(figures, event),
        confusion="confusion" in figures and wording.confusion_table(figures, event),
        reliability=figures.get("reliability") and wording.reliability_table(figures, event),
    )


def write_compare_report(
    path: str,
    comparison: Comparison,
    data_name: str,
    models: Sequence[TrainedModel],
    names: Sequence[str],
) -> None:
    """`models` and `names` are the baseline's and the candidate's."""
    from ctrlr.report import charts

    figures, event = comparison.metrics, models[1].event
    sides = zip(ROLES, (charts.ORANGE, charts.BLUE), comparison.accumulators, models, strict=True)
    series = [
        charts.Series(role, colour, figures[role], accumulator.curves(), model.history.epochs)
        for role, colour, accumulator, model in sides
    ]
    alike = basename(names[0]) == basename(names[1])
    baseline, candidate = names if alike else map(basename, names)
    _render(
        path,
        "compare.html",
        {f"Baseline: {baseline}": models[0], f"Candidate: {candidate}": models[1]},
        title=f"{candidate} against {baseline}",
        subtitle=f"{basename(data_name)}: {about(event, _size(figures['baseline']))}",
        verdict=figures["verdict"],
        outcome=figures["outcome"],
        ruling=wording.ruling(figures, _SEGMENTS),
        differences=wording.comparison_table(figures),
        charts=charts.draw(series),
        segments=wording.segment_tables(figures, event, _SEGMENTS),
    )


def _render(path: str, template: str, models: Mapping[str, TrainedModel], **values: Any) -> None:
    """`models` are by their headings."""
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("ctrlr.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    facts = [(name, model_facts(model, describe_model(model))) for name, model in models.items()]
    page = environment.get_template(template).render(version=__version__, models=facts, **values)
    with atomic_output(path) as file:
        file.write(page.encode(errors="backslashreplace"))


def _size(figures: Mapping[str, Any]) -> str:
    size = f"{wording.count(figures['rows'])} rows"
    if figures.get("ctr") is None:
        return size
    clicks, rate = wording.count(figures["positives"]), wording.cell("ctr", figures["ctr"])
    weighted = "weighted " * (figures["weight"] != figures["rows"])
    return f"{size}, {clicks} clicks, {weighted}click rate {rate}"


def _cards(figures: Mapping[str, Any], event: str) -> list[tuple[str, str, str]]:
    meanings = {
        "log_loss": "lower is better",
        "normalized_entropy": "1 is always guessing the click rate",
        "predicted_over_actual": "1 is the right number of clicks",
    }
    spare = [key for key in ("average_precision", "accuracy", "f1") if figures.get(key) is not None]
    keys = list(dict.fromkeys([*wording.main_keys(figures), *spare]))[:_CARDS]
    notes = {key: about(event, meanings.get(key) or wording.note(key, figures)) for key in keys}
    return [(wording.NAMES[key], wording.cell(key, figures[key]), notes[key]) for key in keys]


def _importance_bars(found: Mapping[str, Any]) -> dict[str, Any]:
    (_, *rows), meaning = wording.importance_table(found)
    rises = [max(each[f"{found['metric']}_increase"], 0) for each in found["importance"]]
    lengths = [rise / (max(rises) or 1) for rise in rises]
    delays = "delays" in found and wording.delay_table(found)
    return {"meaning": meaning, "bars": list(zip(rows, lengths, strict=True)), "delays": delays}


def write_check_report(
    path: str, checked: CheckResult, data_name: str, model: TrainedModel, model_name: str
) -> None:
    from ctrlr.report import charts

    log, profile = checked.period, model.profile
    label = wording.name_of("ctr", model.event) if model.loss.binary else "mean label"
    drawn = []
    for key, name in (("rows", "rows"), ("mean_label", label)):
        if (now := getattr(log, key, None)) is not None:
            past = [getattr(period, key) for period in profile]
            lines = {"learned": [*past, None], "this log": [*[None] * len(past), now]}
            caption = "In the model's recent periods, the oldest first, and in this log."
            percent = model.loss.binary and key != "rows"
            drawn.append(charts.over_time(name, caption, lines, percent, floor=0))
    _render(
        path,
        "check.html",
        {"Model": model},
        title=f"{basename(data_name)} against {basename(model_name)}",
        subtitle=f"{log.rows:,.0f} rows, held against {periods(len(profile))}" if log else "",
        checked=checked,
        columns=_column_rows(checked, model)[:_COLUMNS],
        column_count=len(log.columns) if log else 0,
        charts=drawn,
    )


def _column_rows(checked: CheckResult, model: TrainedModel) -> list[dict[str, Any]]:
    """Those that changed, and then those on which the model relies most."""
    failed, noted = ({each.column for each in own} for own in (checked.findings, checked.notes))
    rows: list[dict[str, Any]] = []
    for now in checked.period.columns if checked.period else ():
        past = past_of(model.profile, now.name)
        if not past or (last := past[-1]).kind != now.kind:
            continue
        told = now.kind == "text"
        row = {
            "name": wording.shortened(now.name, 60),
            "state": "fails" if now.name in failed else "changed" * (now.name in noted),
            "reliance": last.reliance,
            "empty": f"{last.empty:.0%} → {now.empty:.0%}",
            "unseen": f"{usual_unseen(past):.0%} → {now.unseen:.0%}" if told else "",
            "shift": "" if now.kind == "time" else f"{shift_between(last, now):.0%}",
            "before": _typical(last, now),
            "now": _typical(now, now),
        }
        rows.append(row)
    rows.sort(key=lambda row: (row["state"] != "fails", not row["state"], -row["reliance"]))
    return rows


def _typical(column: ColumnSummary, now: ColumnSummary) -> list[str]:
    """A value that is not common in the new log is known only by its hash."""
    if column.quantiles:
        return [span_of(column)]
    shown = []
    for value, share in column.hashes[:_VALUES]:
        text = masked(now.texts.get(value, f"[value {value:04x}]"), now.name)
        shown.append(f"{wording.shortened(text, 28)} ({share:.0%})")
    return shown


def write_backtest_report(path: str, metrics: Metrics, data_name: str, model: TrainedModel) -> None:
    from ctrlr.report import charts

    metric, drawn = metrics["metric"], []
    captions = {
        metric: "By the model that had learned all periods before.",
        "auc": "How well each period's scores rank.",
        "accuracy": "The share of rows whose class was the likeliest.",
        "predicted_over_actual": "Calibration. Dashed is the right number of clicks.",
    }
    for key, caption in captions.items():
        if key in (metric, *wording.shown_keys(metrics)):
            lines = {"": [each[key] for each in metrics["periods"]]}
            name, guide = wording.NAMES[key], 1 if key == "predicted_over_actual" else None
            drawn.append(charts.over_time(name, about(model.event, caption), lines, guide=guide))
    name = wording.NAMES[metric]
    if costs := {f"{periods(age)} stale": x for age, x in wording.stale_costs(metrics).items()}:
        caption = "What a model that missed the last periods would have cost."
        drawn.insert(1, charts.over_time(f"change in {name}", caption, costs, guide=0))
    _render(
        path,
        "backtest.html",
        {"The last model": model},
        title=basename(data_name),
        subtitle=f"{periods(len(metrics['periods']))}, each scored before it was learned",
        summary=wording.backtest_summary(metrics),
        periods=wording.period_table(metrics, model.event),
        metric=name,
        charts=drawn,
    )
