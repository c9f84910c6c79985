"""The model, its detectors and the threshold as one graph that needs neither Python nor this package."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from guard import backend
from guard.backend import Tensor
from guard.calibration import Calibration, as_calibration
from guard.errors import ModelError, OptionError, unknown
from guard.files import PathLike, new_folder
from guard.run import named_outputs, top_class

FORMATS = ("saved_model", "onnx")
_ONNX_OPSET = 18


def export(
    model: keras.Model,
    calibration: Calibration | PathLike,
    folder: PathLike,
    *,
    format: str = "saved_model",
    fpr: float | None = None,
    scores: bool = False,
) -> None:
    """Write a SavedModel into `folder`, or `model.onnx`. Like the calibration, the result is secret.

    The graph gives `rejected`, `labels` and the model's outputs, NaN where rejected. `scores` adds `p_value`,
    which would guide an attacker who can see it.
    """
    if format not in FORMATS:
        raise unknown("format", format, FORMATS)
    if backend.NAME != "tensorflow":
        raise OptionError(
            "Export runs on TensorFlow. Set KERAS_BACKEND=tensorflow; the calibration works on any backend."
        )
    import tensorflow as tf

    known = as_calibration(calibration)
    names = known.inputs.keys or ["inputs"]
    specs = [tf.TensorSpec((None, *f.shape), f.dtype, name) for name, f in zip(names, known.inputs.fields, strict=True)]
    graph = tf.function(
        _guarded(model, known, known.fpr if fpr is None else fpr, scores, format), specs, autograph=False
    )
    with new_folder(folder) as scratch:
        if format == "onnx":
            _write_onnx(graph, specs, scratch / "model.onnx")
        else:
            module = tf.Module()
            module.serve = graph
            tf.saved_model.save(module, str(scratch), {"serving_default": graph})


def _guarded(
    model: keras.Model, known: Calibration, fpr: float, with_scores: bool, format: str
) -> Callable[..., dict[str, Tensor]]:
    scorer, decision = known.scorer(model), known.decision
    threshold = decision.threshold(fpr)
    if scorer.on_host:
        name = scorer.on_host[0].detector.name
        raise OptionError(
            f"The detector {name!r} cannot be exported: part of it runs outside the graph. Calibrate without it, or "
            "without that part (see `guard detectors`; for non-local means, fs:nlm=false)."
        )

    def guarded(*batch: Tensor) -> dict[str, Tensor]:
        valid, safe = [], []
        for field, x in zip(known.inputs.fields, batch, strict=True):
            values, (low, high) = ops.cast(x, "float32"), field.valid_range
            inside = ops.logical_and(values >= float(low), values <= float(high))
            valid.append(ops.all(inside, axis=tuple(range(1, len(x.shape)))))
            safe.append(ops.where(inside, x, ops.zeros_like(x)))
        weights = backend.as_constants(scorer.subject.weights)
        # The ONNX converter cannot put convolutions in a branch, so there every row gets the second look.
        outputs, logits, scores = scorer.in_one_graph(weights, safe, skip_unsuspicious=format != "onnx")
        usable = ops.all(ops.stack([*valid, ops.all(ops.abs(scores) < np.inf, axis=1)], axis=1), axis=1)
        labels = top_class(logits)
        suspicion = decision.suspicion(scores, labels, ops)
        rejected = ops.logical_not(ops.logical_and(usable, suspicion <= threshold))

        def withheld(output: Tensor) -> Tensor:
            return ops.where(
                ops.reshape(rejected, (-1, *[1] * (len(output.shape) - 1))), np.nan, ops.cast(output, "float32")
            )

        named = named_outputs(model, tree.map_structure(withheld, outputs))
        result = (
            {"outputs": next(iter(named.values()))}
            if len(named) == 1
            else {f"outputs_{key}": x for key, x in named.items()}
        )
        if with_scores:
            result["p_value"] = ops.where(usable, ops.cast(decision.p_values(suspicion, ops), "float32"), 0.0)
        return {**result, "rejected": rejected, "labels": ops.where(rejected, -1, labels)}

    return guarded


def _write_onnx(graph: Any, specs: list[Any], path: Path) -> None:
    import onnx
    import tf2onnx

    converted, _ = tf2onnx.convert.from_function(graph, specs, opset=_ONNX_OPSET)

    def operators(body: Any) -> set[str]:
        inner = [attribute.g for node in body.node for attribute in node.attribute if attribute.HasField("g")]
        return {node.op_type for node in body.node}.union(*map(operators, inner))

    # The converter passes on what it cannot translate, leaving a file that no runtime loads.
    if foreign := sorted(name for name in operators(converted.graph) if not onnx.defs.has(name)):
        raise ModelError(f"ONNX has no form of these operators: {', '.join(foreign)}. Export a SavedModel instead.")
    onnx.save(converted, path)
