"""Compilation and gradients: the only code that depends on the Keras backend."""

import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import cache, lru_cache
from typing import Any

import keras
import numpy as np
import optree
from keras import ops, tree

from guard.errors import ModelError

Tensor = Any
Arrays = list[np.ndarray]
Pure = Callable[[list[Tensor], list[Tensor]], Any]
"""From weights and batched tensors to a structure of batched tensors."""

NAME: str = keras.backend.backend()
_MOST_SHAPES = 8  # Compiled forms kept for a model that takes images of any size.
_MOST_EMBEDDED_BYTES = 2**25  # While it optimises a graph, TensorFlow makes a dozen copies of each constant.


def chunk_rows(arrays: Sequence[np.ndarray]) -> int:
    """Rows to run at once: enough to hide the call's overhead, few enough to bound memory."""
    row_size = 2 ** np.ceil(np.log2(max(1, sum(int(np.prod(array.shape[1:])) for array in arrays))))
    most_values = 2**21 if _on_cpu() else 2**23  # A few large images keep a CPU busy, but not an accelerator.
    return int(np.clip(min(max(2**18 / row_size, 32), most_values / row_size), 1, 1024))


def in_chunks(arrays: Sequence[np.ndarray], rows: int | None = None) -> Iterator[Arrays]:
    step = rows or chunk_rows(arrays)
    return ([array[at : at + step] for array in arrays] for at in range(0, len(arrays[0]), step))


@cache
def _on_cpu() -> bool:
    return "cpu" in str(ops.zeros(1).device).lower()


def buckets(largest: int) -> list[int]:
    """1, 2, 3, 4, 6, 8, 12, ...: padding to the next one wastes less than a third."""
    return sorted({size for power in range(11) for size in (2**power, 3 * 2**power) if size <= largest})


def pads(xla: bool) -> bool:
    """Whether a function is compiled anew for each batch size."""
    return NAME == "jax" or (xla and NAME == "tensorflow")


def xla_is_optional() -> bool:
    """Whether it is safe to try XLA unasked. On a GPU it needs CUDA's compiler, which a server may lack."""
    return NAME == "tensorflow" and _on_cpu()


class Compiled:
    """A pure function as a thread-safe call from arrays to arrays, for batches of any size.

    A plain TensorFlow graph is traced once and takes every batch size. XLA, and so JAX, compiles for each size:
    there, batches are padded to a few bucket sizes.
    """

    def __init__(self, function: Pure, weights: list[Tensor], *, xla: bool = False) -> None:
        self._pads = pads(xla)
        self._lock = threading.Lock()
        compilers = {"tensorflow": _tensorflow, "jax": _jax, "torch": _torch}
        if NAME not in compilers:
            raise ModelError(f"The {NAME} backend is not supported. Set KERAS_BACKEND to tensorflow, jax or torch.")
        self._for_signature = lru_cache(_MOST_SHAPES)(
            lambda signature: (compilers[NAME](function, weights, signature, xla), _rows_for(signature))
        )

    def __call__(self, arrays: Sequence[np.ndarray]) -> Any:
        with self._lock:
            call, step = self._for_signature(tuple((array.shape[1:], array.dtype) for array in arrays))
        count = len(arrays[0])
        if 0 < count <= step and not self._pads:
            return call(arrays)
        chunks = [self._chunk(call, chunk) for chunk in (in_chunks(arrays, step) if count else [list(arrays)])]
        return chunks[0] if len(chunks) == 1 else concatenate(chunks)

    def _chunk(self, call: Callable[[Arrays], Any], arrays: Arrays) -> Any:
        count = len(arrays[0])
        size = next(size for size in _BUCKETS if size >= count) if self._pads else max(count, 1)
        return padded(call, arrays, size)


def padded(call: Callable[[Arrays], Any], arrays: Arrays, size: int) -> Any:
    """The call's results for the arrays, from a batch of exactly `size` rows."""
    count = len(arrays[0])
    if size == count:
        return call(arrays)
    filled = [np.concatenate([a, np.zeros((size - count, *a.shape[1:]), a.dtype)]) for a in arrays]
    return optree.tree_map(lambda result: result[:count], call(filled), namespace="keras")


_BUCKETS = buckets(1024)
_Signature = tuple[tuple[tuple[int, ...], np.dtype], ...]


def _rows_for(signature: _Signature) -> int:
    return chunk_rows([np.empty((0, *shape)) for shape, _ in signature])


def concatenate(structures: Sequence[Any]) -> Any:
    """Join like structures of arrays, row-wise."""
    return tree.map_structure(lambda *parts: np.concatenate(parts), *structures)


def _tensorflow(function: Pure, weights: list[Tensor], signature: _Signature, xla: bool) -> Any:
    import tensorflow as tf
    from tensorflow.python.eager.context import context

    # As graph constants, weights let TensorFlow fold normalisation and keep its reordered filters between calls.
    # That pays on a small model. A large one gains little, and all its graphs share the one snapshot.
    size = sum(weight.shape.num_elements() * weight.dtype.size for weight in weights)
    embed = not xla and size <= _MOST_EMBEDDED_BYTES
    layout: list[optree.PyTreeSpec] = []

    def flat(*tensors: Tensor) -> list[Tensor]:
        result = function(as_constants(weights) if embed else weights, list(tensors))
        leaves, structure = optree.tree_flatten(result, namespace="keras")
        layout[:] = [structure]
        return leaves

    specs = [tf.TensorSpec((None, *shape), dtype) for shape, dtype in signature]
    graph = tf.function(flat, jit_compile=xla, autograph=False).get_concrete_function(*specs)
    if graph.variables:
        raise ModelError(
            f"The model reads {graph.variables[0].name!r} through a tf.function or a tf.Variable of its own, so the "
            "guard cannot keep a snapshot of it. Remove the inner tf.function, and make weights with add_weight."
        )
    captured, (structure,) = graph.captured_inputs, layout

    def call(arrays: Arrays) -> Any:
        # The signature is already checked. The public call would check it again, which takes as long as a small model.
        results = context().call_function(graph.name, [*map(tf.constant, arrays), *captured], structure.num_leaves)
        return structure.unflatten([result.numpy() for result in results])

    return call


def _jax(function: Pure, weights: list[Tensor], signature: _Signature, xla: bool) -> Any:
    import jax

    compiled = jax.jit(function)
    return lambda arrays: jax.tree.map(np.array, compiled(weights, list(arrays)))


def _torch(function: Pure, weights: list[Tensor], signature: _Signature, xla: bool) -> Any:
    import torch

    def call(arrays: Arrays) -> Any:
        with torch.no_grad():
            return to_numpy(function(weights, [ops.convert_to_tensor(np.array(array)) for array in arrays]))

    return call


def gradient(function: Callable[[Tensor], tuple[Tensor, Any]], x: Tensor) -> tuple[Tensor, Any]:
    """For `function(x) -> (losses, extra)`: the gradient of the summed losses in x, and the extra."""

    def total(x: Tensor) -> tuple[Tensor, Any]:
        losses, extra = function(x)
        return ops.sum(losses), extra

    if NAME == "jax":
        import jax

        return jax.grad(total, has_aux=True)(x)
    if NAME == "torch":
        import torch

        with torch.enable_grad():
            x = x.detach().requires_grad_()
            loss, extra = total(x)
            found = torch.autograd.grad(loss, x, allow_unused=True)[0] if loss.requires_grad else None
    else:
        import tensorflow as tf

        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(x)
            loss, extra = total(x)
        found = tape.gradient(loss, x)
    return ops.zeros_like(x) if found is None else ops.convert_to_tensor(found), extra


def bare_forms(forward: Callable[[Any], Any]) -> list[Callable[[Any], Any]]:
    """The ways in which a user could compile an unguarded model. Cost is measured against the fastest."""
    forms: list[Callable[[Any], Any]]
    if NAME == "jax":
        import jax

        forms = [jax.jit(forward)]
    elif NAME == "torch":
        import torch

        forms = [torch.no_grad()(forward)]
    else:
        import tensorflow as tf

        forms = [tf.function(forward, jit_compile=xla) for xla in (False, True)]

    def fetching(form: Callable[[Any], Any]) -> Callable[[Any], Any]:
        return lambda x: [ops.convert_to_numpy(result) for result in tree.flatten(form(x))]

    return [fetching(form) for form in forms]


def traceable(layer: keras.Layer, method: str) -> Callable[..., Any]:
    """A layer's `call` in the form to run while tracing."""
    plain = getattr(getattr(type(layer), method), "python_function", None)
    if plain is None:
        return getattr(layer, method)
    import tensorflow as tf

    # Under its own @tf.function, a call would hide its layers and read live weights. It may rely on AutoGraph.
    context = tf.__internal__.autograph.control_status_ctx()
    return tf.__internal__.autograph.tf_convert(plain.__get__(layer), type(context)(type(context.status).ENABLED))


def spare_tensorflow() -> None:
    """On other backends, keep this process from importing TensorFlow, which Keras does wherever it is installed."""
    if NAME != "tensorflow":
        sys.modules.setdefault("tensorflow", None)  # type: ignore[arg-type]


def as_constants(weights: list[Tensor]) -> list[Tensor]:
    """While tracing: copies that are part of the graph."""
    return [ops.convert_to_tensor(ops.convert_to_numpy(weight)) for weight in weights]


def to_numpy(structure: Any) -> Any:
    return tree.map_structure(ops.convert_to_numpy, structure)


def to_tensors(state: Any) -> Any:
    """A state with its arrays as tensors. Numbers, text and flags stay plain, to steer tracing."""
    if isinstance(state, dict):
        return {key: to_tensors(value) for key, value in state.items()}
    if isinstance(state, list):
        return [to_tensors(value) for value in state]
    if isinstance(state, np.ndarray):
        return ops.convert_to_tensor(state.astype(np.float32) if state.dtype.kind == "f" else state)
    return state
