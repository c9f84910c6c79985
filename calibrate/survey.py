"""Look inside a model: find its classification output, its logits and the layers worth reading."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import keras
import numpy as np
from keras import layers as kinds
from keras import ops, tree
from scipy.special import expit, log_softmax, softmax

from guard.anatomy import Anatomy, Tap, resolve_layers
from guard.backend import to_numpy
from guard.errors import DataError, GuardError, ModelError, OptionError, unknown
from guard.hooks import Site, walk
from guard.inputs import Inputs
from guard.run import Recorder, apply_model, forward, named_outputs

_FEWEST_LAYERS, _MOST_LAYERS = 3, 6
_SQUASHES = {"softmax": lambda z: softmax(z, axis=1), "log_softmax": lambda z: log_softmax(z, axis=1), "sigmoid": expit}
_REGRESSION_LOSSES = ("mse", "mae", "mean_squared", "mean_absolute", "huber", "log_cosh")
_BLOCK_ENDS = (kinds.Activation, kinds.ReLU, kinds.LeakyReLU, kinds.PReLU, kinds.ELU, kinds.Add, kinds.Concatenate)
_SEQUENCE_LAYERS = (kinds.RNN, kinds.Bidirectional, kinds.TimeDistributed, kinds.LayerNormalization, kinds.Embedding)


def probe_rows(row_size: int) -> int:
    """The survey holds every layer's output at once, which for one large image is hundreds of megabytes."""
    return 5 if row_size < 2**16 else 3


def survey(
    model: keras.Model, inputs: Inputs, probe: list[np.ndarray], layers: Sequence[str] | None, output: str | None
) -> Anatomy:
    """`probe` holds a few real inputs. `output` names the head to guard, where there are several."""
    recorder = Recorder()
    outputs = _observe(model, inputs, probe, recorder)
    position = _classification(model, outputs, output)
    answers = np.asarray(tree.flatten(outputs)[position], np.float32).reshape(len(probe[0]), -1)
    members = walk(model)
    kind, site, inside = _find_logits(answers, recorder, members)
    if kind == "logits" and any(word in _loss_name(model) for word in _REGRESSION_LOSSES):
        raise ModelError(
            f"This looks like a regression model: a linear output, trained with {_loss_name(model)}. keras-guard "
            "guards classifiers, for which an attack is a change of class."
        )
    taps = _taps(recorder, members, len(probe[0]), site or _source_of(answers, recorder), inputs.field.channels_first)
    chosen = resolve_layers(taps, layers) if layers else _block_ends(taps, members)
    kind = "one_logit" if kind == "logits" and answers.shape[1] == 1 else kind
    return Anatomy(taps, chosen, position, kind, max(2, answers.shape[1]), list(site) if site else None, inside)


def _observe(model: keras.Model, inputs: Inputs, probe: list[np.ndarray], recorder: Recorder) -> Any:
    def run(rows: slice, listener: Recorder) -> Any:
        x = inputs.pack([ops.convert_to_tensor(part[rows]) for part in probe])
        return to_numpy(forward(model, [variable.value for variable in model.variables], x, listener))

    try:
        if not model.built:
            apply_model(model, inputs.pack([ops.convert_to_tensor(part) for part in probe]))
        outputs, tail = run(slice(None), recorder), run(slice(2, None), Recorder(()))
    except GuardError:
        raise
    except Exception as error:  # The user's own layers can raise anything.
        shapes = ", ".join(f"{part.dtype} {part.shape[1:]}" for part in probe)
        raise DataError(f"The model fails on inputs of {shapes}: {error}") from error
    for whole, part in zip(tree.flatten(outputs), tree.flatten(tail), strict=True):
        if np.shape(whole)[:1] != (len(probe[0]),):
            raise ModelError(f"Every output must have one row for each input. One has shape {np.shape(whole)}.")
        whole, part = np.asarray(whole, np.float32), np.asarray(part, np.float32)
        if not np.isfinite(whole).all():
            raise ModelError("The model answers NaN or infinity on the calibration data. Check its weights.")
        if not np.allclose(whole[2:], part, rtol=0, atol=0.05 * np.abs(whole).max()):
            raise ModelError(
                "The model's answer for an input changes with the rest of its batch, so no verdict could be trusted. "
                "Look for a layer that is called with training=True."
            )
    return outputs


def _classification(model: keras.Model, outputs: Any, wanted: str | None) -> int:
    flat = [np.asarray(output, np.float32) for output in tree.flatten(outputs)]
    names = list(named_outputs(model, outputs))
    usable = [index for index, output in enumerate(flat) if sum(size > 1 for size in output.shape[1:]) <= 1]
    if wanted is not None:
        if wanted not in names:
            raise unknown("output", wanted, names)
        usable = [index for index in usable if names[index] == wanted]
    if not usable:
        raise ModelError(
            f"keras-guard guards classifiers, with one score for each class. This model's outputs have the shapes "
            f"{[output.shape[1:] for output in flat]}. Guard a model that pools them into one decision."
        )
    in_range = [index for index in usable if flat[index].min() >= 0 and flat[index].max() <= 1]
    for candidates in (usable, [index for index in usable if _sums_to_one(flat[index])], in_range):
        if len(candidates) == 1:
            return candidates[0]
    raise OptionError(
        f"The model has several outputs that could be its classification: {', '.join(names[i] for i in usable)}. "
        "Name the one to guard with --output-name (output= in Python)."
    )


def _sums_to_one(values: np.ndarray) -> bool:
    rows = values.reshape(len(values), -1)
    return rows.shape[1] > 1 and rows.min() >= 0 and np.allclose(rows.sum(axis=1), 1, atol=0.02)


def _like(answers: np.ndarray, tensors: dict[Site, Any]) -> list[tuple[Site, np.ndarray]]:
    """The recorded tensors with as many values as the answers, latest first."""
    found = [(site, x) for site, x in tensors.items() if ops.is_tensor(x) and np.prod(x.shape) == answers.size]
    return [(site, to_numpy(ops.cast(x, "float32")).reshape(answers.shape)) for site, x in reversed(found)]


def _source_of(answers: np.ndarray, recorder: Recorder) -> Site | None:
    matches = [site for site, values in _like(answers, recorder.outputs) if np.array_equal(values, answers)]
    return matches[-1] if matches else None


def _find_logits(
    answers: np.ndarray, recorder: Recorder, members: list[tuple[str, keras.Layer]]
) -> tuple[str, Site | None, bool]:
    """The output's kind and the logits' place, found by testing which tensor squashes into the answers."""
    many = answers.shape[1] > 1
    bounded = "multi_label" if many else "sigmoid"
    for inside, tensors in ((True, recorder.squashed), (False, recorder.outputs)):
        for site, values in _like(answers, tensors):
            if not inside and np.array_equal(values, answers):
                continue
            for kind, squash in _SQUASHES.items():
                if (many or kind == "sigmoid") and np.allclose(squash(values), answers, rtol=0.01, atol=0.002):
                    return bounded if kind == "sigmoid" else kind, site, inside
    source = _source_of(answers, recorder)
    if source and getattr(members[source[0]][1], "activation", None) is keras.activations.linear:
        return "logits", None, False
    if _sums_to_one(answers):
        return "softmax", None, False
    return bounded if answers.min() >= 0 and answers.max() <= 1 else "logits", None, False


def _loss_name(model: keras.Model) -> str:
    loss = getattr(model, "loss", None)
    return loss.lower() if isinstance(loss, str) else getattr(loss, "name", getattr(loss, "__name__", ""))


def _taps(
    recorder: Recorder, members: list[tuple[str, keras.Layer]], rows: int, last: Site | None, channels_first: bool
) -> list[Tap]:
    taps = []
    for (index, call), output in recorder.outputs.items():
        if (index, call) == last or index == 0:
            break
        path, layer = members[index]
        if hasattr(layer, "data_format"):
            channels_first = layer.data_format == "channels_first"
        elif isinstance(layer, kinds.Permute):
            channels_first = False
        if not ops.is_tensor(output) or "float" not in keras.backend.standardize_dtype(output.dtype):
            continue
        shape = [int(size) for size in output.shape]
        if len(shape) < 2 or shape[0] != rows:
            continue
        moved = channels_first and len(shape) > 2
        rate = float(layer.rate) if isinstance(layer, kinds.Dropout) else 0.0
        name = f"{path}#{call + 1}" if call else path
        taps.append(Tap(name, index, call, [*shape[2:], shape[1]] if moved else shape[1:], moved, rate))
    return taps


def _block_ends(taps: list[Tap], members: list[tuple[str, keras.Layer]]) -> list[str]:
    """One layer for each resolution, and the last hidden vectors. Taps there do not break up fused operations."""

    def pools(tap: Tap) -> bool:
        return "Pooling" in type(members[tap.layer][1]).__name__

    def ends_block(tap: Tap) -> bool:
        layer = members[tap.layer][1]
        activation = getattr(layer, "activation", keras.activations.linear)
        own_class = not type(layer).__module__.startswith("keras.")
        ends = isinstance(layer, (*_BLOCK_ENDS, *_SEQUENCE_LAYERS)) or activation is not keras.activations.linear
        return ends or own_class or pools(tap)

    # Squeeze-and-excitation gates and the like are side branches: small, and followed by larger maps.
    last_map = max((at for at, tap in enumerate(taps) if np.prod(tap.shape[:-1]) > 1), default=-1)
    trunk = [tap for at, tap in enumerate(taps) if at >= last_map or np.prod(tap.shape[:-1]) > 1]
    candidates = [tap for tap in trunk if ends_block(tap) and tap.shape[-1] > 4] or trunk
    chosen = []
    for size, group in groupby(enumerate(candidates), lambda entry: entry[1].shape[:-1]):
        block = list(group)
        if not size:
            chosen += [tap for _, tap in block[-2:]]
            continue
        at, widest = max(block, key=lambda entry: (entry[1].shape[-1], entry[0]))
        following = candidates[block[-1][0] + 1 : block[-1][0] + 2]
        pooled = at == block[-1][0] and following and pools(following[0]) and len(following[0].shape) > 1
        chosen.append(following[0] if pooled else widest)  # The same channels in a quarter of the values.
    if trunk and len(trunk[-1].shape) == 1:  # What the head reads, unless a chosen layer already is that.
        same = chosen and chosen[-1].shape == trunk[-1].shape
        chosen += [] if same or isinstance(members[trunk[-1].layer][1], kinds.Flatten) else [trunk[-1]]
    names = {tap.name for tap in chosen}
    if len(names) <= _FEWEST_LAYERS:  # One resolution throughout, as in a transformer.
        names |= {tap.name for tap in _spread(candidates, _FEWEST_LAYERS + 1)}
    return [tap.name for tap in _spread([tap for tap in taps if tap.name in names], _MOST_LAYERS)]


def _spread(taps: list[Tap], most: int) -> list[Tap]:
    return [taps[at] for at in np.linspace(0, len(taps) - 1, min(most, len(taps))).round().astype(int)]
