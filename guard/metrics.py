"""Prometheus metrics. Guards on one registry share its collectors, and differ by the `model` label."""

import collections
import os
import threading
from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from prometheus_client import REGISTRY, CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from prometheus_client.multiprocess import MultiProcessCollector

from guard.verdict import INVALID, Verdict

P_VALUE_BUCKETS = (0.001, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0)
_LATENCY_BUCKETS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10)
_SIZE_BUCKETS = tuple(2**power for power in range(11))


class _Collectors:
    def __init__(self, registry: CollectorRegistry) -> None:
        def make(kind: Any, name: str, about: str, *labels: str, **options: Any) -> Any:
            return kind(f"guard_{name}", about, ["model", *labels], registry=registry, **options)

        # In multiprocess mode, a gauge with no mode would get one series for each worker.
        shared = {"multiprocess_mode": "mostrecent"}
        self.inputs = make(Counter, "inputs", "Inputs checked, by outcome.", "outcome")
        self.flags = make(Counter, "detector_flags", "Flagged inputs, by the detector that weighed most.", "detector")
        self.underscaled = make(Counter, "underscaled_inputs", "Images within 0 to 1 for a model on another scale.")
        self.latency = make(Histogram, "latency_seconds", "Time for one guarded call.", buckets=_LATENCY_BUCKETS)
        self.batch_size = make(Histogram, "batch_size", "Inputs in one guarded call.", buckets=_SIZE_BUCKETS)
        self.p_value = make(Histogram, "p_value", "P-values of valid inputs.", buckets=P_VALUE_BUCKETS)
        self.budget = make(Gauge, "fpr_budget", "The share of clean inputs that may be rejected.", **shared)
        self.upper_bound = make(Gauge, "fpr_upper_bound", "The top of that share's 95% interval.", **shared)


_collectors: WeakKeyDictionary[CollectorRegistry, _Collectors] = WeakKeyDictionary()
_lock = threading.Lock()


def exposition() -> bytes:
    """The body of a /metrics reply. With PROMETHEUS_MULTIPROC_DIR set, it sums all worker processes."""
    if "PROMETHEUS_MULTIPROC_DIR" not in os.environ:
        return generate_latest()
    registry = CollectorRegistry()
    MultiProcessCollector(registry)
    return generate_latest(registry)


class Metrics:
    """One guard's series. All exist from the start, so that a rate sees the first event."""

    def __init__(
        self, registry: CollectorRegistry | None, model: str, detectors: Sequence[str], *, monitor: bool
    ) -> None:
        registry = REGISTRY if registry is None else registry
        with _lock:
            if registry not in _collectors:
                _collectors[registry] = _Collectors(registry)
            self._all = _collectors[registry]
        self._model = model
        outcomes = {name: self._all.inputs.labels(model, name) for name in ("accepted", "rejected", "flagged", INVALID)}
        self._accepted, self._invalid = outcomes["accepted"], outcomes[INVALID]
        self._flagged = outcomes["flagged" if monitor else "rejected"]
        self._flags = {name: self._all.flags.labels(model, name) for name in detectors}
        self.underscaled = self._all.underscaled.labels(model)
        self._latency, self._batch_size = self._all.latency.labels(model), self._all.batch_size.labels(model)
        self._p_value = self._all.p_value.labels(model)
        self._p_bounds = np.array(P_VALUE_BUCKETS)

    def publish_budget(self, fpr: float, upper_bound: float) -> None:
        self._all.budget.labels(self._model).set(fpr)
        self._all.upper_bound.labels(self._model).set(upper_bound)

    def record(self, verdict: Verdict, seconds: float) -> None:
        rejections, p_values = int(np.count_nonzero(verdict.rejected)), verdict.p_value
        self._accepted.inc(len(verdict) - rejections)
        if rejections:
            counts = collections.Counter(verdict.reasons[verdict.rejected].tolist())
            for reason, count in counts.items():
                for counter in [self._invalid] if reason == INVALID else [self._flagged, self._flags[reason]]:
                    counter.inc(count)
            if INVALID in counts:
                p_values = p_values[verdict.reasons != INVALID]
        self._observe_p_values(p_values)
        self._latency.observe(seconds)
        self._batch_size.observe(len(verdict))

    def _observe_p_values(self, p_values: np.ndarray) -> None:
        # The client has no bulk `observe`, and one call for each row can cost more than a small model.
        self._p_value._sum.inc(float(p_values.sum()))
        for bucket, count in enumerate(np.bincount(self._p_bounds.searchsorted(p_values)).tolist()):
            if count:
                self._p_value._buckets[bucket].inc(count)
