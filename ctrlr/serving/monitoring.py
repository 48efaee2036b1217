"""What `GET /metrics` reports.

prometheus_client's own counters would take a lock and a write for each request and column. So a
worker only appends to lists. It adds them up a few times a second into a file of its own, and the
worker that is asked sums those files.
"""

import os
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path

import msgspec
import numpy as np
from prometheus_client import core as prometheus
from prometheus_client import make_asgi_app
from prometheus_client.registry import Collector

from ctrlr.inference.feed import FeedStatus
from ctrlr.serving.snapshots import LiveModel

_BOUNDS = [float(f"{step}e{power}") for power in range(-5, 1) for step in (1, 2.5, 5)]
_ERRORS = (400, 404, 405, 409, 413, 422, 500)

# By what is counted and its label.
Tally = Counter[tuple[str, str]]
# A model's digest, the totals, and those since that model was loaded.
_Stored = tuple[str, dict[tuple[str, str], float], dict[tuple[str, str], float]]


class Recorder:
    """One process's figures."""

    def __init__(self, folder: Path, role: str) -> None:
        self._path = folder / f"{role}-{os.getpid()}-{os.urandom(4).hex()}.tally"
        self.seconds: list[float] = []
        self.scores: list[float] = []
        self._new: Tally = Counter()
        self._totals: Tally = Counter()
        self._of_model: Tally = Counter()
        self._digest = ""

    def count(self, name: str, label: str, times: int = 1) -> None:
        self._new[name, label] += times

    def flush(self, model: LiveModel | None = None) -> None:
        digest = "" if model is None else model.digest
        if not (self._new or self.seconds or digest != self._digest):
            return
        if digest != self._digest:
            self._digest, self._of_model = digest, Counter()
        if model is not None:
            self._take_from(model)
        self._totals.update(self._new)
        self._of_model.update(self._new)
        self._new.clear()
        partial = self._path.with_suffix(".partial")
        partial.write_bytes(msgspec.msgpack.encode((digest, self._totals, self._of_model)))
        partial.replace(self._path)

    def _take_from(self, model: LiveModel) -> None:
        buckets = np.bincount(np.searchsorted(_BOUNDS, self.seconds)).tolist()
        self._new.update({("bucket", str(number)): count for number, count in enumerate(buckets)})
        self._new.update({("seconds", ""): sum(self.seconds), ("scores", "sum"): sum(self.scores)})
        self._new["scores", "count"] += len(self.scores)
        self._new["scores", "stale"] += model.scorer.stale_rows
        for key, count in zip(
            model.scorer.table_keys, model.scorer.unmatched.tolist(), strict=True
        ):
            self._new["unmatched", key] += count
        model.scorer.stale_rows = model.scorer.unmatched[:] = 0
        self.seconds.clear()
        self.scores.clear()
        counts = model.scorer.take_counts().tolist()
        for column, values, unseen in zip(model.scorer.field_columns, *counts, strict=True):
            self._new["values", column] += values
            self._new["unseen", column] += unseen


def workers_started(folder: Path) -> int:
    return len(list(folder.glob("worker-*.tally")))


def metrics_app(folder: Path, model: LiveModel) -> Callable[..., Awaitable[None]]:
    """The library's own handler, which agrees on a format and compression with the scraper."""
    registry = prometheus.CollectorRegistry(auto_describe=True)
    registry.register(_Sums(folder, model.digest, model.scorer.feed.status()))
    return make_asgi_app(registry)


class _Sums(Collector):
    """A dead worker's file stays, so that no counter falls."""

    def __init__(self, folder: Path, digest: str, feed: FeedStatus | None) -> None:
        self._digest, self._feed = digest, feed
        self._totals: Tally = Counter()
        self._of_model: Tally = Counter()
        for path in folder.glob("*.tally"):
            model, totals, of_model = msgspec.msgpack.decode(path.read_bytes(), type=_Stored)
            self._totals.update(totals)
            self._of_model.update(of_model if model == digest else {})

    def collect(self) -> Iterator[prometheus.Metric]:
        totals, of_model = self._totals, self._of_model
        yield prometheus.InfoMetricFamily("ctrlr_model", "What is served.", {"model": self._digest})
        counts = np.cumsum([totals["bucket", str(each)] for each in range(len(_BOUNDS) + 1)])
        yield prometheus.HistogramMetricFamily(
            "ctrlr_request_latency_seconds",
            "From a scored request's body to its answer.",
            list(zip([*map(str, _BOUNDS), "+Inf"], counts.tolist(), strict=True)),
            totals["seconds", ""],
        )
        errors = {str(status): totals["errors", str(status)] for status in _ERRORS}
        yield _counter("ctrlr_errors", "Requests that failed.", "status", errors)
        swaps = {outcome: totals["swaps", outcome] for outcome in ("loaded", "refused")}
        yield _counter("ctrlr_model_swaps", "Changes of the model file.", "outcome", swaps)

        yield prometheus.SummaryMetricFamily(
            "ctrlr_score", "Scores given.", totals["scores", "count"], totals["scores", "sum"]
        )
        if count := of_model["scores", "count"]:
            mean = of_model["scores", "sum"] / count
            yield prometheus.GaugeMetricFamily("ctrlr_mean_score", "Of this model.", mean)

        if unmatched := _labelled(totals, "unmatched"):
            yield _counter(
                "ctrlr_missing_keys", "Keys that a side table lacks.", "column", unmatched
            )
        if self._feed:
            gauge, (is_stale, idle) = prometheus.GaugeMetricFamily, self._feed
            yield gauge("ctrlr_feed_stale", "1 while scores do without live features.", is_stale)
            yield gauge("ctrlr_feed_idle_seconds", "Since the last event came.", idle)
            yield _counter("ctrlr_events", "Events taken.", "outcome", _labelled(totals, "events"))
            yield prometheus.CounterMetricFamily(
                "ctrlr_stale_scores", "Given without live features.", totals["scores", "stale"]
            )

        yield _counter("ctrlr_values", "Values read.", "column", _labelled(totals, "values"))
        unseen = _labelled(totals, "unseen")
        yield _counter("ctrlr_unseen_values", "Values that training never saw.", "column", unseen)
        shares = prometheus.GaugeMetricFamily(
            "ctrlr_unseen_share", "Of the values that this model read.", labels=["column"]
        )
        for column, values in _labelled(of_model, "values").items():
            shares.add_metric([column], of_model["unseen", column] / max(values, 1))
        yield shares


def _labelled(tally: Tally, name: str) -> dict[str, int]:
    return {label: count for (kind, label), count in tally.items() if kind == name}


def _counter(name: str, meaning: str, label: str, counts: dict[str, int]) -> prometheus.Metric:
    family = prometheus.CounterMetricFamily(name, meaning, labels=[label])
    for value, count in counts.items():
        family.add_metric([value], count)
    return family
