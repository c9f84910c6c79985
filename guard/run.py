"""A model with frozen weights, and one forward pass of it as detectors see it."""

from collections.abc import Callable, Collection, Sequence
from copy import copy
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from guard.anatomy import Anatomy
from guard.backend import Compiled, Tensor
from guard.errors import ModelError
from guard.hooks import Listener, Site, hooked
from guard.inputs import Inputs


def apply_model(model: keras.Model, x: Any) -> Any:
    """What `model.predict` computes. KerasHub tasks apply their preprocessor there, but not in `model(x)`."""
    if isinstance(model, keras.Model) and type(model).__module__.startswith("keras_hub."):
        x = model.preprocess_samples(x)
    return model(x, training=False)


def forward(model: keras.Model, weights: Sequence[Tensor], x: Any, listener: Listener) -> Any:
    """The model's outputs under `weights`. Nothing that the pass would update reaches the model."""
    mapping = list(zip(model.variables, weights, strict=True))
    with hooked(model, listener), keras.StatelessScope(mapping, initialize_variables=False):
        return apply_model(model, x)


def named_outputs(model: keras.Model, outputs: Any) -> dict[str, Any]:
    """The flattened outputs, by their keys or their layers' names, or else by number."""
    flat = tree.flatten(outputs)
    names = [str(path[-1]) for path, _ in tree.flatten_with_path(outputs)] if isinstance(outputs, dict) else []
    names = names or getattr(model, "output_names", None) or []
    return dict(zip(names if len(set(names)) == len(flat) else map(str, range(len(flat))), flat, strict=True))


def snapshot(model: keras.Model) -> list[Tensor]:
    """Weights that later training leaves alone. TensorFlow shares their memory with the model until it writes."""
    return [ops.copy(ops.stop_gradient(variable.value)) for variable in model.variables]


class Recorder(Listener):
    """Keeps the outputs at the given sites, or at all of them."""

    def __init__(self, sites: Collection[Site] | None = None, edit: Callable[[Site, Any], Any] | None = None) -> None:
        self.outputs: dict[Site, Any] = {}
        self.squashed: dict[Site, Tensor] = {}
        self._sites, self._edit = sites, edit

    def called(self, site: Site, output: Any) -> Any:
        if self._sites is None or site in self._sites:
            self.outputs[site] = output
        return self._edit(site, output) if self._edit else output

    def squashing(self, site: Site, logits: Tensor) -> None:
        self.squashed[site] = logits


class Subject:
    """The guarded model: a snapshot of its weights, with what is known of its inputs and layers."""

    def __init__(self, model: keras.Model, inputs: Inputs, anatomy: Anatomy) -> None:
        self.model, self.inputs, self.anatomy = model, inputs, anatomy
        self.weights = snapshot(model)
        self._logits = self.compile(lambda weights, flat: self.run(weights, flat).logits)

    def with_inputs(self, inputs: Inputs) -> "Subject":
        """The same snapshot and compiled logits, under a revised description of the same shapes."""
        revised = copy(self)
        revised.inputs = inputs
        return revised

    @property
    def takes_images(self) -> bool:
        return self.inputs.field.kind == "image"

    def compile(self, function: Callable[[list[Tensor], list[Tensor]], Any], *, xla: bool = False) -> Compiled:
        return Compiled(function, self.weights, xla=xla)

    def logits(self, batch: list[np.ndarray]) -> np.ndarray:
        return self._logits(batch)

    def run(
        self,
        weights: list[Tensor],
        inputs: list[Tensor],
        layers: Collection[str] = (),
        edit: Callable[[Site, Any], Any] | None = None,
    ) -> "Run":
        """One forward pass, tapping `layers`. `edit` may replace any layer's output on the way."""
        taps = [self.anatomy.by_name[name] for name in layers]
        logits_site: Any = tuple(self.anatomy.logits_site or ())
        recorder = Recorder({logits_site, *(tap.site for tap in taps)}, edit)
        recorder.keeps_floats = self.takes_images and not self.inputs.field.dtype.startswith("float")
        outputs = forward(self.model, weights, self.inputs.pack(inputs), recorder)
        try:
            tapped = {tap.name: ops.cast(recorder.outputs[tap.site], "float32") for tap in taps}
            source = recorder.squashed if self.anatomy.logits_inside else recorder.outputs
            logits = source[logits_site] if logits_site else None
        except KeyError:
            raise ModelError("A layer that the calibration reads did not run. Calibrate this model again.") from None
        for tap in taps:
            if tap.channels_first:
                tapped[tap.name] = ops.moveaxis(tapped[tap.name], 1, -1)
        return Run(self, weights, inputs, self._as_logits(logits, outputs), tapped, outputs)

    def _as_logits(self, found: Tensor | None, outputs: Any) -> Tensor:
        kind = self.anatomy.output_kind
        values = ops.cast(tree.flatten(outputs)[self.anatomy.output] if found is None else found, "float32")
        if found is None and kind in ("softmax", "sigmoid", "multi_label"):
            values = _log(values) if kind == "softmax" else _log(values) - _log(1 - values)
        if np.prod(values.shape[1:]) == 1:
            half = ops.reshape(values, (-1, 1)) / 2
            return ops.concatenate([-half, half], axis=1)
        return ops.reshape(values, (-1, self.anatomy.classes))


def top_class(logits: Tensor) -> Tensor:
    """`argmax`, whose TensorFlow form in Keras takes a dozen operations, one of which ONNX lacks."""
    return ops.top_k(logits, 1)[1][:, 0]


def _log(probabilities: Tensor) -> Tensor:
    return ops.log(ops.maximum(probabilities, 1e-30))


@dataclass
class Run:
    """One forward pass over a batch. Every tensor has one row for each input."""

    subject: Subject
    weights: list[Tensor]
    inputs: list[Tensor]
    logits: Tensor
    """One column for each class; two for a model with one sigmoid."""
    layers: dict[str, Tensor] = field(default_factory=dict)
    """The layers that detectors asked for: float32, channels last."""
    outputs: Any = None
    precomputed: dict[str, Tensor] = field(default_factory=dict)
    """What each detector's `precompute` returned, by detector name."""

    @cached_property
    def unit(self) -> Tensor:
        """The primary input in unit space."""
        spec = self.subject.inputs
        return spec.field.to_unit(self.inputs[spec.primary], ops)

    @cached_property
    def predicted(self) -> Tensor:
        """The predicted class, one-hot."""
        return ops.one_hot(top_class(self.logits), self.subject.anatomy.classes, dtype="float32")

    def inputs_from(self, copies: Sequence[Tensor]) -> list[Tensor]:
        """Model inputs for changed copies of `unit`, one copy after another."""
        spec = self.subject.inputs
        changed = spec.field.differentiable(ops.concatenate(list(copies)), ops)
        repeated = [ops.concatenate([part] * len(copies)) for part in self.inputs]
        return spec.with_primary(repeated, changed)

    def rerun(self, copies: Sequence[Tensor]) -> Tensor:
        """Logits of shape (copies, rows, classes) for changed copies of `unit`, run as one batch."""
        logits = self.subject.run(self.weights, self.inputs_from(copies)).logits
        return ops.reshape(logits, (len(copies), -1, self.subject.anatomy.classes))
