"""The batched sources that Keras accepts besides arrays: tf.data, PyDataset, loaders and generators."""

from collections.abc import Iterator
from typing import Any

import keras


def is_stream(x: Any) -> bool:
    loader = hasattr(x, "batch_sampler")  # A PyTorch DataLoader, known without importing PyTorch.
    return isinstance(x, Iterator | keras.utils.PyDataset) or hasattr(x, "as_numpy_iterator") or loader


def labelled_batches(source: Any) -> Iterator[tuple[Any, Any]]:
    """(inputs, labels or None) for each batch. As in Keras, a tuple is (x,), (x, y) or (x, y, weights)."""
    if hasattr(source, "as_numpy_iterator"):
        source = source.as_numpy_iterator()
    for batch in source:
        if isinstance(batch, tuple) or (isinstance(batch, list) and hasattr(source, "batch_sampler")):
            yield keras.utils.unpack_x_y_sample_weight(batch)[:2]
        else:
            yield batch, None
