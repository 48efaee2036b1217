"""An FM's batches, against its steps by the row. All rows are synthetic."""

import signal
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import ctrlr as api
from ctrlr.data.windows import WINDOW_ROWS, Rows
from ctrlr.models import fm
from ctrlr.models.sharded import BATCH_ROWS
from ctrlr.persistence.model_file import load_model
from tests import planted

LONG = 2 * WINDOW_ROWS + 1001
FM = {"model": "fm", "factors": 12, "factor_lr": 0.1, "factor_l2_sum": 10, "factor_init": 0.1}
FLAGS = [word for name, value in FM.items() for word in (f"--{name.replace('_', '-')}", value)]


def learned(parameters, rows, rows_met, threads=1):
    parameters = parameters.copy()
    steps = fm.SPEC.steps(parameters, threads)
    steps.begin(rows, rows_met, reading=False)
    assert steps.grain == (BATCH_ROWS if rows_met else 1)
    return parameters, steps.learn(rows, np.arange(len(rows.labels), dtype=np.int32), 0.0)


@pytest.mark.parametrize("valued", [False, True])
def test_rows_with_no_feature_in_common_are_learned_as_one_by_one(valued):
    random, count = np.random.default_rng(0), BATCH_ROWS + 77
    matrix = (random.random((400, 3000)) < 0.01) * 1.0
    start = api.fit(matrix, random.integers(0, 2, 400), bias=False, **FM | {"factor_l2_sum": 0})
    parameters = start._stored.parameters
    offsets = np.append(0, random.integers(0, 12, count).cumsum()).astype(np.int32)
    slots = 2 + random.permutation(parameters.slot_count - 2)[: offsets[-1]].astype(np.uint32)
    values = random.normal(0, 2, len(slots) * valued).astype(np.float32)
    labels, weights = random.integers(0, 2, count) * 1.0, random.uniform(0, 3, count).astype("f4")
    rows = Rows(offsets, slots, offsets * valued, values, np.empty(0, np.uint16), labels, weights)
    (naive, naive_loss), (fast, loss) = (learned(parameters, rows, x, 4) for x in (0, LONG))
    assert np.abs(naive.vectors() - parameters.vectors()).max() > 0.01
    assert loss == pytest.approx(naive_loss, rel=1e-5)
    assert fast.weights() == pytest.approx(naive.weights(), abs=2e-5)
    assert fast.vectors() == pytest.approx(naive.vectors(), abs=2e-5)
    assert fast.evidence == pytest.approx(naive.evidence, rel=1e-2, abs=1e-3)


def test_threads_and_a_checkpoint_change_no_byte(ctrlr, write, monkeypatch):
    lines = planted.libsvm_lines(LONG)
    rows = write(
        "rows", "".join(f"{x[:-1]} {200 + n % 5000}:{n % 7}\n" for n, x in enumerate(lines))
    )
    line, models = ("train", rows, *FLAGS, "--epochs", 2), set()
    for threads in (1, 2, 8):
        ctrlr(*line, "--threads", threads, "-o", "m")
        models.add(Path("m").read_bytes())
    monkeypatch.setattr("ctrlr.training.checkpoints.Checkpoints._is_due", stop_at(100_000))
    ctrlr(*line, "--checkpoint-every", 30_001, "-o", "cut", status=130)
    monkeypatch.setattr("ctrlr.training.checkpoints.Checkpoints._is_due", stop_at(10 * LONG))
    assert WINDOW_ROWS < load_model("cut.ckpt").checkpoint.rows < 2 * WINDOW_ROWS
    ctrlr("train", rows, "--resume", "cut.ckpt", "-o", "m")
    assert models == {Path("m").read_bytes()}


def stop_at(rows):
    def is_due(self, since):
        if self._model.checkpoint.rows >= rows:
            signal.raise_signal(signal.SIGTERM)
        return since >= self._every.rows

    return is_due


@pytest.mark.parametrize("rate", [0.1, 0.4])
def test_new_features_that_come_together_do_not_overshoot(monkeypatch, rate):
    """Thirty columns say the same, and their values are all new in the second window."""
    random = np.random.default_rng(0)
    group = random.integers(0, 3, LONG) + 3 * (np.arange(LONG) >= WINDOW_ROWS)
    rates = np.array([0.1, 0.2, 0.3, 0.05, 0.2, 0.7])
    log = {"click": (random.random(LONG) < rates[group]) * 1}
    log |= {"time": 1_700_000_000 + np.arange(LONG)} | {f"c{n}": group for n in range(30)}
    losses = []
    for sharded in (False, True):
        monkeypatch.setattr(fm.SPEC, "sharded", sharded)
        model = api.fit(pa.table(log), label="click", drop="time", **FM | {"factor_lr": rate})
        losses.append(model._stored.history.best["train_loss"])
    assert losses[1] < 1.01 * losses[0]  # without damping, it is a tenth to a quarter more
    last = pa.table(log).slice(LONG - 100)
    assert model.predict(last) == pytest.approx(rates[group[-100:]], abs=0.04)
