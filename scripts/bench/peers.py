"""Other tools at work, each task in a process of its own: `python peers.py TASK ARGUMENT…`.

A task imports only what it uses, since its time and memory are measured.
"""

import json
import os
import sys
from pathlib import Path
from typing import Any

CRITEO_COUNTS = 13
CRITEO_COLUMNS = [f"I{n}" for n in range(1, 14)] + [f"C{n}" for n in range(1, 27)]


def judge(labelled: str, scores: str) -> dict[str, float]:
    import numpy as np
    from sklearn.metrics import log_loss, roc_auc_score

    with open(labelled) as file:
        clicks = [float(line.split(None, 1)[0]) > 0 for line in file]
    chances = np.loadtxt(scores, usecols=0)
    return {"auc": roc_auc_score(clicks, chances), "log_loss": log_loss(clicks, chances)}


def _read(path: str, columns: int | None = None) -> tuple:
    """Column k is index k + 1, as in LIBLINEAR."""
    from sklearn.datasets import load_svmlight_file

    matrix, labels = load_svmlight_file(path, zero_based=False)
    matrix.resize(len(labels), columns or matrix.shape[1])
    matrix.indices, matrix.indptr = matrix.indices.astype("i4"), matrix.indptr.astype("i4")
    return matrix, labels


def sklearn_train(data: str, model: str) -> None:
    import pickle

    from sklearn.linear_model import SGDClassifier

    learner = SGDClassifier("log_loss", random_state=0).fit(*_read(data))
    with open(model, "wb") as file:
        pickle.dump(learner, file)


def sklearn_predict(model: str, data: str, scores: str) -> None:
    import pickle

    import numpy as np

    with open(model, "rb") as file:
        learner = pickle.load(file)
    np.savetxt(scores, learner.predict_proba(_read(data, learner.n_features_in_)[0])[:, 1])


def sklearn_encode(log: str, output: str, bits: str) -> None:
    """The script that users write: counts in log-scale buckets, then hashing, in batches."""
    import itertools
    import math

    from sklearn.datasets import dump_svmlight_file
    from sklearn.feature_extraction import FeatureHasher

    def tokens(cells: list[str]) -> list[str]:
        counts = [
            cell if not cell or int(cell) <= 2 else f"b{int(math.log(int(cell)) ** 2)}"
            for cell in cells[:CRITEO_COUNTS]
        ]
        pairs = zip(CRITEO_COLUMNS, counts + cells[CRITEO_COUNTS:], strict=True)
        return [f"{name}={value}" for name, value in pairs]

    hasher = FeatureHasher(2 ** int(bits), input_type="string", alternate_sign=False)
    with open(log) as lines, open(output, "wb") as file:
        while rows := [line.rstrip("\n").split("\t") for line in itertools.islice(lines, 20_000)]:
            matrix = hasher.transform(tokens(row[1:]) for row in rows)
            dump_svmlight_file(matrix, [int(row[0]) for row in rows], file, zero_based=False)


def liblinear_train(*arguments: str) -> None:
    """Takes the arguments of LIBLINEAR's own `train` program."""
    from liblinear import liblinearutil

    *flags, data, model = arguments
    matrix, labels = _read(data)
    liblinearutil.save_model(model, liblinearutil.train(labels, matrix, " ".join(flags)))


def _liblinear_margins(model: str, data: str) -> tuple:
    import numpy as np

    with open(model) as file:
        header = dict(line.split(None, 1) for line in iter(file.readline, "w\n"))
        weights = np.loadtxt(file) * (1 if header["label"].split()[0] == "1" else -1)
    features, bias = int(header["nr_feature"]), float(header["bias"])
    matrix, labels = _read(data, features)
    margins = matrix @ weights[:features] + (bias * weights[-1] if bias >= 0 else 0)
    return margins, labels, weights


def liblinear_predict(model: str, data: str, scores: str) -> None:
    import numpy as np

    np.savetxt(scores, 1 / (1 + np.exp(-_liblinear_margins(model, data)[0])))


def liblinear_objective(model: str, data: str, l2: str) -> dict[str, float]:
    import numpy as np

    margins, labels, weights = _liblinear_margins(model, data)
    loss = np.logaddexp(0, np.where(labels > 0, -margins, margins)).mean()
    return {"objective": loss + float(l2) / 2 * weights @ weights}


def save_matrix(data: str, matrix: str) -> None:
    """Without the columns that no row uses, which would only slow a solver with dense weights."""
    import numpy as np

    import ctrlr

    rows, labels = ctrlr.read_libsvm(data)[:2]
    places = np.cumsum(np.bincount(rows.indices) > 0, dtype="i4") - 1
    with open(matrix, "wb") as file:
        arrays = {"indices": places[rows.indices], "offsets": rows.indptr.astype("i4")}
        np.savez(file, values=rows.data.astype("f4"), labels=labels, **arrays)


def _load_matrix(matrix: str) -> tuple:
    import numpy as np
    from scipy.sparse import csr_matrix

    stored = np.load(matrix)
    return csr_matrix((stored["values"], stored["indices"], stored["offsets"])), stored["labels"]


def _objective(rows: Any, labels: Any, cost: str, weights: Any) -> float:
    import numpy as np

    weights = weights.ravel().astype("f8")
    margins = rows @ weights
    loss = np.logaddexp(0, np.where(labels > 0, -margins, margins)).sum()
    return float(loss + weights @ weights / (2 * float(cost))) / len(labels)


def matrix_objective(matrix: str, cost: str, weights: str) -> dict[str, float]:
    import numpy as np

    return {"objective": _objective(*_load_matrix(matrix), cost, np.load(weights))}


def _ctrlr_solver(cost: str, rows: int) -> Any:
    from ctrlr.estimators import CtrlrClassifier

    l2 = 1 / (float(cost) * rows)
    return CtrlrClassifier(optimizer="lbfgs", bias=False, l2=l2, n_jobs=_cores())


def _snapml_solver(cost: str, epochs: int) -> Any:
    """The dual form, which its manual recommends, with no test of convergence to wait for."""
    from snapml import LogisticRegression

    return LogisticRegression(
        max_iter=epochs, regularizer=1 / float(cost), tol=1e-12, n_jobs=_cores()
    )


def _timed_fit(solver: Any, rows: Any, labels: Any, weights: str) -> dict[str, float]:
    import time

    import numpy as np

    solver.fit(rows[:1000], labels[:1000])  # so that no import is timed
    start = time.perf_counter()
    solver.fit(rows, labels)
    seconds = time.perf_counter() - start
    np.save(weights, solver.coef_)
    return {"seconds": seconds}


def ctrlr_fit(matrix: str, cost: str, weights: str) -> dict[str, float]:
    rows, labels = _load_matrix(matrix)
    return _timed_fit(_ctrlr_solver(cost, len(labels)), rows, labels, weights)


def snapml_fit(matrix: str, cost: str, weights: str, epochs: str) -> dict[str, float]:
    return _timed_fit(_snapml_solver(cost, int(epochs)), *_load_matrix(matrix), weights)


def snapml_epochs(matrix: str, cost: str, output: str) -> None:
    """Write the fewest epochs after which its objective is within 1e-5 of ctrlr's."""
    import bisect

    rows, labels = _load_matrix(matrix)
    ours = _ctrlr_solver(cost, len(labels)).fit(rows, labels).coef_
    goal = _objective(rows, labels, cost, ours) + 1e-5

    def reaches(epochs: int) -> bool:
        weights = _snapml_solver(cost, epochs).fit(rows, labels).coef_
        return _objective(rows, labels, cost, weights) <= goal

    most = next(filter(reaches, (2**power for power in range(3, 11))), None)
    if most is None:
        sys.exit("Snap ML did not reach the objective.")
    least = 1 if most == 8 else most // 2 + 1
    Path(output).write_text(str(bisect.bisect_left(range(most), True, least, key=reaches)))


def _cores() -> int | None:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()


def xlearn_train(kind: str, data: str, model: str, epochs: str, valid: str = "") -> None:
    """Its default rate and penalty, on all cores; with `valid`, it stops early."""
    import xlearn

    learner = getattr(xlearn, f"create_{kind}")()
    learner.setTrain(data)
    if valid:
        learner.setValidate(valid)
    settings = {"task": "binary", "k": 8 if kind == "fm" else 4, "epoch": int(epochs)}
    learner.fit({**settings, "nthread": _cores(), "log": model + "-log"}, model)


def xlearn_predict(kind: str, model: str, data: str, scores: str) -> None:
    import xlearn

    learner = getattr(xlearn, f"create_{kind}")()
    learner.setTest(data)
    learner.setSigmoid()
    learner.predict(model, scores)


def torch_prepare(libffm: str, tensors: str) -> None:
    """PyTorch's best format: a label and 39 indices a row, in field order, ready to load."""
    import numpy as np

    with open(libffm) as file:
        cells = np.loadtxt((line.replace(":", " ") for line in file), np.int32)
    indices = np.take_along_axis(cells[:, 2::3], cells[:, 1::3].argsort(), axis=1)
    with open(tensors, "wb") as file:
        np.save(file, np.column_stack([cells[:, 0], indices]))


def torch_train(tensors: str, model: str, bits: str, epochs: str) -> dict[str, list]:
    import time

    import numpy as np
    import torch
    from torch import nn

    torch.manual_seed(0)
    rows = torch.from_numpy(np.load(tensors))
    embeddings = nn.Embedding(2 ** int(bits), 8, sparse=True)
    nn.init.normal_(embeddings.weight, std=0.01)
    layers = nn.Sequential(
        nn.Linear(39 * 8, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 1)
    )
    network = nn.Sequential(embeddings, nn.Flatten(), layers, nn.Flatten(0))
    optimizers = [
        torch.optim.Adagrad(embeddings.parameters(), lr=0.01),
        torch.optim.Adam(layers.parameters(), lr=1e-3, fused=True),
    ]
    history = []
    for _ in range(int(epochs)):
        start = time.perf_counter()
        for batch in rows[torch.randperm(len(rows))].split(512):
            network.zero_grad()
            margins = network(batch[:, 1:])
            nn.functional.binary_cross_entropy_with_logits(margins, batch[:, 0].float()).backward()
            for optimizer in optimizers:
                optimizer.step()
        history.append({"seconds": time.perf_counter() - start})
    torch.save(network, model)
    return {"epochs": history}


def torch_predict(model: str, tensors: str, scores: str) -> None:
    import numpy as np
    import torch

    with torch.no_grad():
        margins = torch.load(model, weights_only=False)(torch.from_numpy(np.load(tensors)[:, 1:]))
    np.savetxt(scores, margins.sigmoid().numpy())


if __name__ == "__main__":
    result = globals()[sys.argv[1]](*sys.argv[2:])
    if result is not None:
        print(json.dumps(result))
