"""`Guard`: the model's stand-in. validate -> model with taps -> scores -> p-value -> verdict -> metrics."""

import time
from collections.abc import Callable, Iterator
from itertools import islice
from numbers import Real
from typing import Any

import keras
import numpy as np
from keras import ops, tree
from prometheus_client import CollectorRegistry

from guard.backend import buckets, chunk_rows, in_chunks, pads, xla_is_optional
from guard.calibration import Calibration, as_calibration
from guard.errors import DataError, OptionError, Rejected, unknown
from guard.files import PathLike
from guard.fingerprint import probe
from guard.metrics import Metrics
from guard.mismatch import MismatchWatch, logger
from guard.pixels import ImageSource, decode_image
from guard.streams import is_stream, labelled_batches
from guard.verdict import INVALID, Verdict

MODES = ("reject", "monitor")
_READ_ONLY_METHODS = {
    "summary",
    "get_layer",
    "count_params",
    "get_config",
    "get_weights",
    "to_json",
    "compute_output_shape",
}


class Guard:
    """Wraps a Keras model, and rejects the inputs that look adversarial. Safe to call from many threads.

    Args:
        model: The model that was calibrated. The guard answers from a snapshot of its weights.
        calibration: A `Calibration`, or the path of its file.
        fpr: The share of clean inputs that may be rejected. Defaults to the calibration's.
        mode: "reject", or "monitor" to flag and count but withhold nothing.
        fill: What stands in the outputs of a rejected input. With it, `predict` no longer raises.
        name: The `model` label of the metrics. Defaults to the model's name.
        registry: A Prometheus registry. Defaults to the global one.
        on_reject: Called as `on_reject(inputs, verdict)` with the rejected rows of each batch that has any.
        jit_compile: On TensorFlow, whether to compile with XLA. By default, `warmup` takes it where it is quicker.
    """

    def __init__(
        self,
        model: keras.Model,
        calibration: Calibration | PathLike,
        *,
        fpr: float | None = None,
        mode: str = "reject",
        fill: float | None = None,
        name: str | None = None,
        registry: CollectorRegistry | None = None,
        on_reject: Callable[[Any, Verdict], object] | None = None,
        jit_compile: bool | None = None,
    ) -> None:
        if mode not in MODES:
            raise unknown("mode", str(mode), MODES)
        if fill is not None and not isinstance(fill, Real):
            raise OptionError(f"fill must be one number, such as -1 or NaN. Received: {fill!r}.")
        if on_reject is not None and not callable(on_reject):
            raise OptionError(f"on_reject must be a function of (inputs, verdict). Received: {on_reject!r}.")
        self._model, self._calibration = model, as_calibration(calibration)
        self._fpr = self._calibration.fpr if fpr is None else fpr
        _, upper_bound = self._calibration.decision.interval(self._fpr)
        self._scorer, self._jit_compile = self._calibration.scorer(model, xla=bool(jit_compile)), jit_compile
        self._mode, self._fill, self._on_reject = mode, fill, on_reject
        self._name = str(model.name if name is None else name)
        self._inputs, self._detectors = self._calibration.inputs, self._calibration.detector_names
        self._reasons = np.array([*self._detectors, INVALID, ""])
        self._metrics = Metrics(registry, self._name, self._detectors, monitor=mode == "monitor")
        self._metrics.publish_budget(self._fpr, upper_bound)
        self._watch = MismatchWatch(self._inputs.field, self._name, self._metrics.underscaled)

    @property
    def model(self) -> keras.Model:
        """The unguarded model, for training and saving. After training, calibrate and wrap it again."""
        return self._model

    @property
    def calibration(self) -> Calibration:
        return self._calibration

    @property
    def fpr(self) -> float:
        return self._fpr

    @property
    def mode(self) -> str:
        return self._mode

    @property
    def name(self) -> str:
        return self._name

    def check(self, x: Any) -> Verdict:
        """A verdict for each input of a batch. Never raises for a flagged or invalid one."""
        return self._joined(list(self.check_batches(x))) if is_stream(x) else self._check(self._inputs.flatten(x))

    def check_batches(self, source: Any, batch_size: int | None = None) -> Iterator[Verdict]:
        """One verdict for each batch of a tf.data set, PyDataset, generator or list, or each slice of an array."""
        return map(self._check, self._batches(source, batch_size, list_of_batches=True))

    def predict(
        self,
        x: Any,
        batch_size: int | None = None,
        verbose: Any = "auto",
        steps: int | None = None,
        callbacks: Any = None,
    ) -> Any:
        """What the model's own `predict` returns. Raises `Rejected` if any input is rejected, unless `fill` is set."""
        if batch_size is None and steps is None and callbacks is None and not is_stream(x):
            return self.predict_on_batch(x)
        listeners = keras.callbacks.CallbackList(callbacks, model=self._model, verbose=0, epochs=1, steps=steps)
        listeners.on_predict_begin()
        verdicts = []
        for step, batch in enumerate(islice(self._batches(x, batch_size or 32, list_of_batches=False), steps)):
            listeners.on_predict_batch_begin(step)
            verdicts.append(self._check(batch))
            listeners.on_predict_batch_end(step, {"outputs": verdicts[-1].outputs})
        listeners.on_predict_end()
        return self._answer(self._joined(verdicts))

    def predict_on_batch(self, x: Any) -> Any:
        batch = self._inputs.flatten(x)
        return self._answer(self._check(batch), batch)

    def __call__(self, x: Any, training: bool | None = False) -> Any:
        if training:
            raise OptionError("A guard only predicts. To train, call guard.model.")
        return tree.map_structure(ops.convert_to_tensor, self.predict_on_batch(x))

    def evidence(self, x: Any) -> dict[str, np.ndarray]:
        """By detector, the numbers behind its score for each input. For study: it rejects and counts nothing."""
        batch = [field.admit(part)[0] for field, part in zip(self._inputs.fields, self._inputs.flatten(x), strict=True)]
        return dict(zip(self._detectors, self._scorer.evidence(batch)[1], strict=True))

    def warmup(self, max_batch_size: int | None = None) -> "Guard":
        """Compile ahead of traffic, for batches up to the given size or of any size. Counted in no metric."""
        sample = [probe(field)[:1] for field in self._inputs.fields]
        largest = min(max_batch_size or chunk_rows(sample), chunk_rows(sample))
        for size in [*buckets(largest), largest] if pads(bool(self._jit_compile)) else [1]:
            self._scorer([np.repeat(part, size, axis=0) for part in sample], exercise_all=True)
        if self._jit_compile is None and xla_is_optional():
            self._scorer.race(sample, largest)
        return self

    def read_image(self, source: ImageSource) -> np.ndarray:
        """An image file as a batch of one, by the recipe that calibration used."""
        field = self._inputs.field
        if field.image_shape is None:
            raise DataError(f"This model takes {field.kind} of shape {tuple(field.shape)}, not images.")
        return field.from_levels(decode_image(source, tuple(field.image_shape))[None])

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        value = getattr(self._model, name)
        if callable(value) and not isinstance(value, keras.Layer) and name not in _READ_ONLY_METHODS:
            raise AttributeError(f"A guard has no {name}(): it would bypass the checks. Call guard.model.{name}().")
        return value

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.startswith("_"):
            raise AttributeError(f"A guard's {name} cannot be set. Set it on guard.model, or make a new Guard.")
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        return f"Guard({self._name!r}, detectors={self._detectors}, fpr={self._fpr:g}, mode={self._mode!r})"

    def _batches(self, source: Any, batch_size: int | None, *, list_of_batches: bool) -> Iterator[list[np.ndarray]]:
        if batch_size is not None and batch_size < 1:
            raise OptionError(f"batch_size must be at least 1. Received: {batch_size}.")
        if is_stream(source) or (list_of_batches and self._inputs.keys is None and isinstance(source, list | tuple)):
            return (self._inputs.flatten(x) for x, _ in labelled_batches(source))
        return in_chunks(self._inputs.flatten(source), batch_size)

    def _joined(self, verdicts: list[Verdict]) -> Verdict:
        empty = [np.zeros((0, *field.shape), field.dtype) for field in self._inputs.fields]
        return Verdict.join(verdicts) if verdicts else self._check(empty)

    def _check(self, batch: list[np.ndarray]) -> Verdict:
        started = time.perf_counter()
        verdict = self._judge(batch)
        if len(verdict):
            self._watch.observe(batch[self._inputs.primary])
            self._metrics.record(verdict, time.perf_counter() - started)
        if self._on_reject and verdict.rejected.any():
            try:
                self._on_reject(
                    self._inputs.pack([part[verdict.rejected] for part in batch]), verdict[verdict.rejected]
                )
            except Exception:  # A broken log must not let an attacker fail other people's requests.
                logger.exception("Guard %r: on_reject failed. The verdict stands.", self._name)
        return verdict

    def _judge(self, batch: list[np.ndarray]) -> Verdict:
        admitted = [field.admit(part) for field, part in zip(self._inputs.fields, batch, strict=True)]
        outputs, labels, scores = self._scorer([part for part, _ in admitted])
        invalid = ~np.isfinite(scores).all(axis=1)  # Finite values can still overflow inside the model.
        for _, faulty in admitted:
            invalid |= faulty
        if has_invalid := invalid.any():
            scores[invalid] = np.nan
            self._watch.tell_once(INVALID, f"an input is invalid: {self._fault(batch, int(invalid.argmax()))}")
        decision = self._calibration.decision
        p_value = decision.p_values(decision.suspicion(scores, labels))
        if has_invalid:
            p_value[invalid] = 0
        rejected = p_value <= self._fpr
        reasons = np.full(len(rejected), -1)
        if rejected.any():
            reasons[rejected] = decision.surprise(scores[rejected]).argmax(axis=1)
            reasons[invalid] = -2
            if self._mode == "reject":
                outputs = tree.map_structure(lambda output: self._withheld(output, rejected), outputs)
                labels[rejected] = -1
        by_name = dict(zip(self._detectors, scores.T, strict=True))
        return Verdict(rejected, outputs, labels, p_value, by_name, self._reasons[reasons])

    def _withheld(self, output: np.ndarray, rejected: np.ndarray) -> np.ndarray:
        filled = output.astype(np.float64 if output.dtype.kind in "iub" else output.dtype)
        filled[rejected] = np.nan if self._fill is None else self._fill
        return filled

    def _fault(self, batch: list[np.ndarray], row: int) -> str:
        for field, part in zip(self._inputs.fields, batch, strict=True):
            if field.admit(part[row : row + 1])[1][0]:
                return field.fault(part[row])
        return "its values overflow inside the model"

    def _answer(self, verdict: Verdict, batch: list[np.ndarray] | None = None) -> Any:
        if self._mode == "monitor" or self._fill is not None or not verdict.rejected.any():
            return verdict.outputs
        message = (
            f"Rejected {np.count_nonzero(verdict.rejected)} of {len(verdict)} inputs; on clean traffic the "
            f"{self._fpr * 100:g}% budget predicts {self._fpr * len(verdict):.2g} by chance."
        )
        if len(invalid := np.flatnonzero(verdict.reasons == INVALID)):
            message += f" Input {invalid[0]} is invalid" + (f": {self._fault(batch, invalid[0])}." if batch else ".")
        raise Rejected(
            f"{message} This error's .verdict holds the accepted outputs. To handle rejections row by row, use "
            "check() or check_batches(), or give Guard a fill value.",
            verdict,
        )
