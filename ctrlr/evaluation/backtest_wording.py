"""A backtest in words and table cells, the same on the terminal and in the report."""

import os
from collections.abc import Mapping
from typing import Any

from ctrlr.evaluation.wording import NAMES, Table, cell, decimal, shortened

_SHOWN = ("rows", "ctr", "auc", "predicted_over_actual", "accuracy")


def shown_keys(backtest: Mapping[str, Any]) -> list[str]:
    """The figures beside the loss. Accuracy says nothing of a click model."""
    periods = backtest["periods"]
    known = [key for key in _SHOWN if any(each.get(key) is not None for each in periods)]
    unwanted = (backtest["metric"], "accuracy" * ("ctr" in known))
    return [key for key in known if key not in unwanted]


def period_table(backtest: Mapping[str, Any]) -> Table:
    metric, periods = backtest["metric"], backtest["periods"]
    keys = [*shown_keys(backtest), metric]
    ages = [age for age, cost in backtest["stale_cost"].items() if cost is not None]
    folders = {os.path.dirname(each["period"]) for each in periods}
    name_of = os.path.basename if len(folders) == 1 else str
    rows = [
        [
            shortened(name_of(each["period"]), 60),
            *(cell(key, each[key]) for key in keys),
            *(_signed(stale_cost(each, age, metric)) for age in ages),
        ]
        for each in periods
    ]
    return [["period", *(NAMES[key] for key in keys), *(f"{age} stale" for age in ages)], *rows]


def stale_cost(period: Mapping[str, Any], age: str, metric: str) -> float | None:
    stale = period["stale"].get(age, {}).get(metric)
    return None if stale is None else float(stale - period[metric])


def summary(backtest: Mapping[str, Any]) -> str:
    name, count = NAMES[backtest["metric"]], len(backtest["periods"])
    mean = cell(backtest["metric"], backtest["mean"])
    sentences = [f"Over {count:,} period{'s' * (count > 1)} the {name} is {mean}."]
    sentences += [
        f"A model {age} period{'s' * (age != '1')} stale changes it by {_signed(cost)}."
        for age, cost in backtest["stale_cost"].items()
        if cost is not None
    ]
    return " ".join(sentences)


def _signed(value: float | None) -> str:
    return "" if value is None else "+" * (value >= 0) + decimal(value)
