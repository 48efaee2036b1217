"""Live features as a team makes them by hand, and LightGBM on them. Nothing here is ctrlr's.

python by_hand.py PARTS DELAY_SECONDS

PARTS has EB-NeRD's train.csv, valid.csv and test.csv. It prints each model's GAUC on the last.
"""

import json
import sys

import lightgbm
import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

CATEGORIES = ["device_type", "is_sso_user", "is_subscriber", "gender", "postcode", "age"]
PRIOR_ROWS = 10


def decayed(log: pd.DataFrame, key: list[str], half_lives: list[int], delay: int) -> dict:
    """Each row's counters, from the events of its key that are `delay` older."""
    events = log.groupby([*key, "second"]).click.agg(["size", "sum"]).reset_index()
    sums, last = np.zeros((len(events), len(half_lives), 2)), None
    rates = np.log(2) / np.array(half_lives)[:, None]
    for row, (*own, second, shown, clicks) in enumerate(events.itertuples(index=False)):
        before = (
            sums[row - 1] * np.exp(rates * (last[1] - second)) if last and last[0] == own else 0
        )
        sums[row], last = before + np.array([shown, clicks]), (own, second)
    events = events.assign(row=events.index, seen=events.second)
    events["first"] = events.groupby(key).second.transform("min")
    asked = log[key].assign(second=log.second - delay)
    found = pd.merge_asof(asked, events.sort_values("second", kind="stable"), on="second", by=key)
    since, name = (log.second - found.seen).to_numpy(), "_".join(key)
    now = np.nan_to_num(
        sums[found.row.fillna(0).astype(int)] * np.exp(-rates * since[:, None, None])
    )
    made = {f"{name}_since": since, f"{name}_age": (log.second - found["first"]).to_numpy()}
    for place, half_life in enumerate(half_lives):
        shown, clicks = now[:, place].T
        made[f"{name}_shown_{half_life}"] = shown
        made[f"{name}_rate_{half_life}"] = (clicks + PRIOR_ROWS * 0.09) / (shown + PRIOR_ROWS)
    return made


def gauc(rows: pd.DataFrame, scores: np.ndarray) -> float:
    lists = [
        x for _, x in rows.assign(score=scores).groupby("impression_id") if x.click.nunique() > 1
    ]
    return np.average(
        [roc_auc_score(x.click, x.score) for x in lists], weights=list(map(len, lists))
    )


def main(parts: str, delay: str) -> None:
    names = ("train", "valid", "test")
    log = pd.concat(pd.read_csv(f"{parts}/{name}.csv").assign(part=name) for name in names)
    times = pd.to_datetime(log.impression_time)
    log = log.assign(
        second=(times - times.min()).dt.total_seconds().astype(int), hour=times.dt.hour
    )
    log = log.sort_values(["second", "impression_id"], kind="stable", ignore_index=True)
    live = pd.DataFrame(
        decayed(log, ["candidate_id"], [900, 7200, 86_400], int(delay))
        | decayed(log, ["user_id", "candidate_id"], [86_400], int(delay))
    )
    lists = log.groupby("impression_id").click
    plain = live.join(log[[*CATEGORIES, "hour"]].astype(float)).assign(
        length=lists.transform("size")
    )
    logs = np.log(live + 1e-3)
    relative = (logs - logs.groupby(log.impression_id).transform("mean")).add_suffix("_in_list")
    test = log.part == "test"
    found = {"recent click rate": gauc(log[test], live.candidate_id_rate_7200[test].to_numpy())}
    for title, inputs in (("", plain), (", and relative to the list", plain.join(relative))):
        for objective in ("binary", "lambdarank"):
            train, valid = (
                lightgbm.Dataset(
                    inputs[own],
                    log.click[own],
                    group=log[own].groupby("impression_id", sort=False).size(),
                )
                for own in (log.part == "train", log.part == "valid")
            )
            settings = {"objective": objective, "learning_rate": 0.05, "eval_at": 20, "verbose": -1}
            stopping = [lightgbm.early_stopping(100, verbose=False)]
            model = lightgbm.train(settings, train, 1000, [valid], callbacks=stopping)
            found[f"LightGBM, {objective}{title}"] = gauc(log[test], model.predict(inputs[test]))
    print(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
