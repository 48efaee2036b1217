import numpy as np
import pandas as pd
import pytest

import ctrlr as api

START = 1_736_121_600
FLAGS = {"label": "click", "time": "time", "group": "request", "numeric": ["price"]}
LIVE = FLAGS | {"live": "1m", "recent": [["item"], ["user", "item"]], "epochs": 2}


def news(lists, seed=0, length=5):
    """Synthetic lists of items that come and go within the hour, and differ widely in appeal."""
    random = np.random.default_rng(seed)
    times = np.sort(random.integers(0, lists * 6, lists)).repeat(length)
    items = times // 300 + np.argsort(random.random((lists, 12)))[:, :length].reshape(-1)
    price = random.integers(1, 99, len(items))
    margins = random.normal(-1.5, 1.5, items.max() + 1)[items] - price / 100
    log = {"request": np.arange(lists).repeat(length), "time": START + times}
    log |= {"user": random.integers(0, 40, lists).repeat(length), "item": items, "price": price}
    return pd.DataFrame(log | {"click": (random.logistic(size=len(items)) < margins) * 1})


@pytest.fixture(scope="session")
def parts():
    log = news(3000)
    cut = log.time.iloc[12_000]
    return log[log.time < cut], log[log.time >= cut].reset_index(drop=True)


@pytest.fixture(scope="session")
def model(parts):
    return api.fit(parts[0], **LIVE)


def requests(log):
    """Each list's context, its candidates, and its events."""
    for _, shown in log.groupby("request"):
        rows = shown.to_dict("records")
        context = {name: rows[0][name] for name in ("time", "user")}
        yield context, [{name: row[name] for name in ("item", "price")} for row in rows], rows
