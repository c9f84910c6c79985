"""Intercept layers for the length of one forward pass, leaving the model as it was.

`call` is shadowed on each layer instance, under a lock. The shadow acts only in the context that installed it, so
other threads can use the model meanwhile.
"""

import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import keras

from guard.backend import Tensor, traceable

Site = tuple[int, int]
"""A layer's position in `walk`, and which of its calls is meant. Unlike names, these survive rebuilding a model."""

_lock = threading.RLock()
_active: ContextVar[object] = ContextVar("guard_hooks", default=None)
_ABSENT = object()
# What these hold runs inside a loop or on folded batches, out of a tap's reach.
_SEALED = (keras.layers.RNN, keras.layers.Bidirectional, keras.layers.TimeDistributed, keras.layers.MultiHeadAttention)
_SQUASHING = (keras.activations.softmax, keras.activations.sigmoid, keras.activations.log_softmax)


class Listener:
    """What `hooked` reports to. The defaults change nothing."""

    keeps_floats = False
    """Whether float inputs skip a model's cast to its declared integer dtype, which would cut off gradients."""

    def called(self, site: Site, output: Any) -> Any:
        """Sees a layer's output, and returns what the next layer gets."""
        return output

    def squashing(self, site: Site, logits: Tensor) -> None:
        """Sees what goes into a layer's softmax or sigmoid activation."""


def walk(model: keras.Layer) -> list[tuple[str, keras.Layer]]:
    """The model and every layer in it, each once, with a path such as `backbone/conv1`."""
    found: dict[int, tuple[str, keras.Layer]] = {}

    def visit(layer: keras.Layer, path: str) -> None:
        if id(layer) in found:
            return
        found[id(layer)] = (path, layer)
        if not isinstance(layer, _SEALED):
            for inner in layer._flatten_layers(include_self=False, recursive=False):
                if not isinstance(inner, keras.layers.InputLayer):
                    visit(inner, f"{path}/{inner.name}" if path else inner.name)

    visit(model, "")
    return list(found.values())


@contextmanager
def hooked(model: keras.Layer, listener: Listener) -> Iterator[None]:
    calls: Counter[int] = Counter()
    shadowed: list[tuple[keras.Layer, str, Any]] = []

    def shadow(layer: keras.Layer, attribute: str, replacement: Callable[..., Any]) -> None:
        original = getattr(layer, attribute)

        def switch(*args: Any, **kwargs: Any) -> Any:
            return (replacement if _active.get() is listener else original)(*args, **kwargs)

        switch.__name__, switch.__wrapped__ = getattr(original, "__name__", attribute), original  # type: ignore[attr-defined]
        shadowed.append((layer, attribute, vars(layer).get(attribute, _ABSENT)))
        vars(layer)[attribute] = switch  # Past Keras's attribute tracking.

    def install(index: int, layer: keras.Layer) -> None:
        method = "quantized_call" if getattr(layer, "quantization_mode", None) else "call"
        call, activation = traceable(layer, method), vars(layer).get("activation")

        def watched_call(*args: Any, **kwargs: Any) -> Any:
            output = call(*args, **kwargs)
            calls[index] += 1
            return listener.called((index, calls[index] - 1), output)

        def watched_activation(logits: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            listener.squashing((index, calls[index]), logits)
            return activation(logits, *args, **kwargs)  # type: ignore[misc]

        shadow(layer, method, watched_call)
        if activation in _SQUASHING and not isinstance(layer, _SEALED):
            shadow(layer, "activation", watched_activation)
        graph = getattr(layer, "_functional", None) or layer
        if listener.keeps_floats and hasattr(graph, "_convert_inputs_to_tensors"):
            shadow(graph, "_convert_inputs_to_tensors", list)

    with _lock:
        token = _active.set(listener)
        try:
            for index, (_, layer) in enumerate(walk(model)):
                install(index, layer)
            yield
        finally:
            _active.reset(token)
            for layer, attribute, before in reversed(shadowed):
                if before is _ABSENT:
                    del vars(layer)[attribute]
                else:
                    vars(layer)[attribute] = before
