"""Metrics in words and table cells, the same on the terminal and in the report.

The command line loads this, so it has no numpy. An `event` is what a positive label is called.
"""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ctrlr.errors import about

NAMES = {
    "rows": "rows",
    "positives": "clicks",
    "weight": "total weight",
    "ctr": "click rate",
    "auc": "AUC",
    "gauc": "GAUC",
    "ndcg": "NDCG",
    "mrr": "MRR",
    "log_loss": "log loss",
    "normalized_entropy": "normalized entropy",
    "mean_prediction": "mean prediction",
    "predicted_over_actual": "predicted / actual",
    "average_precision": "average precision",
    "accuracy": "accuracy",
    "precision": "precision",
    "recall": "recall",
    "f1": "F1",
    "best_f1": "best F1",
    "precision_at_k": "precision at K",
    "recall_at_k": "recall at K",
    "rmse": "RMSE",
    "mse": "squared error",
    "mae": "MAE",
    "r2": "R²",
    "macro_f1": "macro F1",
    "unknown_label_rows": "unknown labels",
    "unseen_entries": "unseen entries",
}
EPOCH_NAMES = {"train_loss": "train loss"} | {
    f"valid_{key}": f"valid {NAMES[key]}"
    for key in ("auc", "gauc", "ndcg", "log_loss", "rmse", "accuracy")
}
_OUTCOMES = {"better": "better", "worse": "worse", "unclear": "within noise"}
_MISHAPS = {  # shown only if there are any
    "unknown_label_rows": "rows with a label that the model does not know",
    "unseen_entries": "of features never seen in training",
}
_COUNTS = ("rows", "positives", "weight", *_MISHAPS)
_LEADING = ("auc", "gauc", "ndcg", "mrr", "log_loss", "predicted_over_actual")  # of a click model
_AT_THRESHOLD = ("accuracy", "precision", "recall", "f1", "confusion")
_RATES = ("ctr", "mean_prediction")
_MAIN = (
    "auc", "log_loss", "normalized_entropy", "predicted_over_actual", "rmse", "mae", "r2",
    "macro_f1",
)  # fmt: skip
_BY_PERIOD = ("rows", "ctr", "auc", "gauc", "log_loss", "predicted_over_actual", "accuracy")

Figures = Mapping[str, Any]
Table = list[list[str]]  # its first row is the heading


def name_of(key: str, event: str) -> str:
    return about(event, NAMES[key])


def periods(number: int) -> str:
    return f"{number:,} period{'s' * (number > 1)}"


def count(value: float) -> str:
    return f"{value:,}" if isinstance(value, int) else f"{value:,.6g}"


def decimal(value: float) -> str:
    """Four decimals, and more for the small losses of rare clicks."""
    size = abs(value)
    if size and not 1e-5 <= size < 1e9:
        return f"{value:.2e}"
    return f"{value:,.{4 if size >= 0.1 or not size else 5 if size >= 0.01 else 6}f}"


def cell(key: str, value: float | None) -> str:
    if value is None:
        return "n/a"
    if key in _COUNTS:
        return count(value)
    return f"{100 * value:#.4g}%" if key in _RATES else decimal(value)


def span(bounds: Sequence[float] | None) -> str:
    return "n/a" if bounds is None else " to ".join(map(decimal, bounds))


def change(key: str, difference: Figures, overall: Figures) -> list[str]:
    """A difference and its interval, to as many decimals as the overall interval has meaning."""
    low, high = overall[f"{key}_interval"] or (0, 0)
    places = min(max(4, _places((high - low) / 2 or 1)), 12)
    return _with_interval(difference[key], difference[f"{key}_interval"], places)


def _places(reach: float) -> int:
    """The decimals that show two digits of it."""
    return 1 - math.floor(math.log10(reach))


def _with_interval(value: float | None, bounds: Sequence[float] | None, places: int) -> list[str]:
    return [
        "n/a" if value is None else f"{value:+,.{places}f}",
        "n/a" if bounds is None else " to ".join(f"{bound:+,.{places}f}" for bound in bounds),
    ]


def epoch_figures(epoch: Figures) -> list[str]:
    known = (key for key in EPOCH_NAMES if epoch.get(key) is not None)
    return [f"{EPOCH_NAMES[key]} {epoch[key]:.5f}" for key in known]


def feature_name(feature: Figures) -> str:
    name = feature["name"] or f"feature {feature['index']}"
    return f"{name} (class {feature['class']})" if "class" in feature else name


def segment_name(segment: Figures, longest: int = 40) -> str:
    value = segment["value"]
    if value is None:
        return f"({segment['pooled_values']:,} other values)"
    return shortened(value, longest) or "(empty)"


def shortened(text: str, longest: int) -> str:
    return text if len(text) <= longest else text[: longest - 1] + "…"


def note(key: str, metrics: Figures) -> str:
    """What must be known to read a figure: its interval, its threshold, or why it is undefined."""
    if key in metrics["undefined"]:
        return str(metrics["undefined"][key])
    bounds = metrics.get(f"{key}_interval")
    notes = [f"95% interval {span(bounds)}"] * bool(bounds)
    if key == "gauc":
        notes.append(f"over {metrics['gauc_groups']:,} groups with both classes")
    if notes:
        return ", ".join(notes)
    if key in _AT_THRESHOLD and "threshold" in metrics:
        return f"at threshold {metrics['threshold']:g}"
    if key == "best_f1":
        return f"at threshold {metrics['best_f1_threshold']:.6g}"
    return f"K = {metrics['k']:,}" if key.endswith("_at_k") else _MISHAPS.get(key, "")


def without_threshold(metrics: Figures) -> Figures:
    """Where clicks are rare, hardly a probability is above 0.5, so its figures say nothing."""
    if metrics.get("mean_prediction") is None:
        return metrics
    return {key: value for key, value in metrics.items() if key not in _AT_THRESHOLD}


def figure_rows(metrics: Figures, event: str) -> Table:
    """The name, value and note of each figure, without a heading."""
    keys = dict.fromkeys((*_LEADING, *NAMES)) if "auc" in metrics else NAMES
    shown = [key for key in keys if key in metrics and (metrics[key] or key not in _MISHAPS)]
    if metrics["weight"] == metrics["rows"]:
        shown.remove("weight")
    notes = {key: about(event, note(key, metrics)) for key in shown}
    rows = [[name_of(key, event), cell(key, metrics[key]), notes[key]] for key in shown]
    flattered = ["held out", "no", "the model learned from these rows, so the figures flatter it"]
    return [flattered] * ("learned_from_these_rows" in metrics) + rows


def confusion_table(metrics: Figures, event: str) -> Table:
    tp, fp, fn, tn = (count(metrics["confusion"][key]) for key in ("tp", "fp", "fn", "tn"))
    heading = f"threshold {metrics['threshold']:g}", "clicks", "non-clicks"
    return [[about(event, each) for each in heading], ["above", tp, fp], ["not above", fn, tn]]


def reliability_table(metrics: Figures, event: str) -> Table:
    def rates(*values: float) -> str:
        return " to ".join(cell("ctr", value) for value in values)

    size = "rows" if metrics["weight"] == metrics["rows"] else "weight"
    rows = [
        [
            rates(row["lowest"], row["highest"]),
            count(row["weight"]),
            rates(row["mean_prediction"]),
            rates(row["ctr"]),
            rates(*row["ctr_interval"]),
        ]
        for row in metrics["reliability"]
    ]
    return [["predictions", size, "mean prediction", name_of("ctr", event), "95% interval"], *rows]


def main_keys(metrics: Figures) -> list[str]:
    """The few metrics that have a column in a table of segments."""
    keys = ("accuracy", *_MAIN) if "macro_f1" in metrics else _MAIN
    return [key for key in keys if metrics.get(key) is not None]


def segment_tables(
    metrics: Figures, event: str, most: int, intervals: bool = False
) -> list[tuple[Table, str]]:
    """A table and its footnote for each --by column, of an evaluation or a comparison."""
    by, found = metrics.get("by", []), []
    for column in [by] if isinstance(by, str) else by:
        parts = [each for each in metrics["segments"] if each.get("column", by) == column]
        notes = []
        if "verdict" in metrics:
            # The heaviest, and every further one in which the candidate is worse.
            shown = parts[:most] + [each for each in parts[most:] if each["outcome"] == "worse"]
            figures = _compared_columns(metrics, shown)
            if len(parts) > 1:
                notes.append("An outcome allows for the number of segments; an interval does not.")
        else:
            figures = _segment_columns(metrics, shown := parts[:most], event, intervals)
        if more := len(parts) - len(shown):
            notes.append(f"{more:,} smaller segment{'s are' if more > 1 else ' is'} in --json.")
        names = [column, *map(segment_name, shown)]
        found.append((list(map(list, zip(names, *figures, strict=True))), " ".join(notes)))
    return found


def _segment_columns(
    metrics: Figures, shown: Sequence[Figures], event: str, intervals: bool
) -> Iterator[list[str]]:
    for key in [key for key in ("rows", "positives", "ctr") if key in metrics] + main_keys(metrics):
        yield [name_of(key, event), *(cell(key, each[key]) for each in shown)]
        if intervals and key == "auc":
            yield ["95% interval", *(span(each["auc_interval"]) for each in shown)]


def _compared_columns(comparison: Figures, shown: Sequence[Figures]) -> Iterator[list[str]]:
    metric, overall = comparison["metric"], comparison["difference"]
    yield ["rows", *(count(each["rows"]) for each in shown)]
    for key in [*(key for key in _paired_keys(comparison) if key != metric), metric]:
        changes, spans = zip(*(change(key, x["difference"], overall) for x in shown), strict=True)
        yield [f"{NAMES[key]} change", *changes]
    yield ["95% interval", *spans]
    yield ["outcome", *(_OUTCOMES[each["outcome"]] for each in shown)]


def _paired_keys(comparison: Figures) -> list[str]:
    return [key for key in NAMES if comparison["difference"].get(key) is not None]


def comparison_table(comparison: Figures) -> Table:
    baseline, candidate = comparison["baseline"], comparison["candidate"]
    difference = comparison["difference"]
    size, paired = f"{count(comparison['rows'])} rows", _paired_keys(comparison)
    rows = [[size, "baseline", "candidate", "difference", "95% interval"]]
    for key in dict.fromkeys([*paired, *main_keys(baseline), *main_keys(candidate)]):
        changed = change(key, difference, difference) if key in paired else ["", ""]
        rows.append([NAMES[key], cell(key, baseline[key]), cell(key, candidate[key]), *changed])
    return rows


def ruling(metrics: Figures, most: int = 10) -> list[str]:
    """A heading, and a sentence for each failure. Nothing, if nothing was required."""
    if not metrics.get("failures"):
        notes = "".join(f" Note that {note}." for note in metrics.get("notes", ()))
        return [f"The candidate passes.{notes}"] * ("passed" in metrics)
    failed = metrics["failures"]
    lines = [f"{reason[0].upper()}{reason[1:]}." for reason in failed[:most]]
    more = [f"{len(failed) - most:,} more reasons are in --json."] * (len(failed) > most)
    return ["The candidate fails:", *lines, *more]


def importance_table(found: Figures) -> tuple[Table, str]:
    """Each column's rise in the loss, and what the figures mean."""
    metric, name = found["metric"], NAMES[found["metric"]]
    key, columns = f"{metric}_increase", found["importance"]
    # Two digits of the narrower intervals, but no more than six of the loss itself.
    reach = sorted(each["interval"][1] - each[key] for each in columns)[len(columns) // 2]
    places = max(0, _places(max(reach, 1e-5 * found[metric], 1e-11)))
    rows = [
        [shortened(each["column"], 60), *_with_interval(each[key], each["interval"], places)]
        for each in columns
    ]
    meaning = (
        f"How much the {name} of {decimal(found[metric])} rises when a column is shuffled, "
        f"on {found['rows']:,} rows."
    )
    return [["column", f"{name} increase", "95% interval"], *rows], meaning


def delay_table(found: Figures) -> Table:
    """The figures of a model whose events come later than it was trained for."""
    keys = [key for key in found["delays"][0] if key != "delay"]
    rows = [[each["delay"], *(cell(key, each[key]) for key in keys)] for each in found["delays"]]
    return [["events come after", *(NAMES[key] for key in keys)], *rows]


def shown_keys(backtest: Figures) -> list[str]:
    """The figures beside the loss. Accuracy says nothing of a click model."""
    found = backtest["periods"]
    known = [key for key in _BY_PERIOD if any(each.get(key) is not None for each in found)]
    unwanted = (backtest["metric"], "accuracy" * ("ctr" in known))
    return [key for key in known if key not in unwanted]


def period_table(backtest: Figures, event: str) -> Table:
    keys, found = [*shown_keys(backtest), backtest["metric"]], backtest["periods"]
    names = [each["period"] for each in found]
    if len(set(map(os.path.dirname, names))) == 1:
        names = list(map(os.path.basename, names))
    columns = [
        ["period", *(shortened(name, 60) for name in names)],
        *([name_of(key, event), *(cell(key, each[key]) for each in found)] for key in keys),
        *([f"{age} stale", *map(_signed, costs)] for age, costs in stale_costs(backtest).items()),
    ]
    return list(map(list, zip(*columns, strict=True)))


def stale_costs(backtest: Figures) -> dict[int, list[float | None]]:
    """For each age, what a model that missed so many periods adds to each period's loss."""

    def cost(period: Figures, age: str) -> float | None:
        stale = period["stale"].get(age, {}).get(backtest["metric"])
        return None if stale is None else float(stale - period[backtest["metric"]])

    ages = (age for age, mean in backtest["stale_cost"].items() if mean is not None)
    return {int(age): [cost(each, age) for each in backtest["periods"]] for age in ages}


def backtest_summary(backtest: Figures) -> str:
    name, mean = NAMES[backtest["metric"]], cell(backtest["metric"], backtest["mean"])
    sentences = [f"Over {periods(len(backtest['periods']))} the {name} is {mean}."]
    for age in stale_costs(backtest):
        cost = _signed(backtest["stale_cost"][str(age)])
        sentences.append(f"A model {periods(age)} stale changes it by {cost}.")
    return " ".join(sentences)


def _signed(value: float | None) -> str:
    return "" if value is None else "+" * (value >= 0) + decimal(value)
