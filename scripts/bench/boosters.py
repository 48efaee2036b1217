"""CatBoost or LightGBM on a log's parts: two threads, early stopping, and otherwise defaults.

python boosters.py catboost|lightgbm FOLDER SEED NUMBERS TIME

It prints the test log loss, and the seconds from reading the logs to the trained model.
"""

import json
import sys
import time

import numpy as np
import pandas as pd

PATIENCE, THREADS = 100, 2


def read(path: str, numbers: list[str], hour: str) -> tuple[pd.DataFrame, np.ndarray]:
    table = pd.read_csv(path, dtype=str, keep_default_na=False)
    for name in numbers:
        table[name] = pd.to_numeric(table[name], errors="coerce")
    if hour:
        table[hour] = table[hour].str[-2:]
    return table, table.pop("click").to_numpy(int)


def catboost(train, valid, categories: list[str], seed: int):
    from catboost import CatBoostClassifier

    model = CatBoostClassifier(
        thread_count=THREADS, random_seed=seed, verbose=False, allow_writing_files=False
    )
    model.fit(*train, cat_features=categories, eval_set=valid, early_stopping_rounds=PATIENCE)
    return model.predict_proba


def lightgbm(train, valid, categories: list[str], seed: int):
    from lightgbm import LGBMClassifier, early_stopping

    known = {name: pd.Index(train[0][name].unique()) for name in categories}

    def coded(table: pd.DataFrame) -> pd.DataFrame:
        return table.assign(**{name: known[name].get_indexer(table[name]) for name in known})

    model = LGBMClassifier(n_estimators=1000, n_jobs=THREADS, random_state=seed, verbose=-1)
    model.fit(
        coded(train[0]),
        train[1],
        eval_set=[(coded(valid[0]), valid[1])],
        categorical_feature=categories,
        callbacks=[early_stopping(PATIENCE, verbose=False)],
    )
    return lambda table: model.predict_proba(coded(table))


def main(tool: str, folder: str, seed: str, listed: str, hour: str) -> None:
    numbers, start = list(filter(None, listed.split(","))), time.perf_counter()
    train, valid = (read(f"{folder}/{part}.csv", numbers, hour) for part in ("train", "valid"))
    categories = [name for name in train[0] if name not in numbers]
    predict = {"catboost": catboost, "lightgbm": lightgbm}[tool](
        train, valid, categories, int(seed)
    )
    seconds = time.perf_counter() - start
    test, clicks = read(f"{folder}/test.csv", numbers, hour)
    loss = -np.log(predict(test)[np.arange(len(clicks)), clicks]).mean()
    print(json.dumps({"log_loss": loss, "seconds": seconds}))


if __name__ == "__main__":
    main(*sys.argv[1:])
