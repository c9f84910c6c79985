"""Small networks, written once as functions of plain arrays: Keras trains the same function that later scores."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from guard.backend import Tensor, to_numpy
from guard.parts.heads import Parameters, bounded_iterations


def new_layer(rng: np.random.Generator, *shape: int, gain: float = 2.0) -> Parameters:
    """A dense layer (inputs, units) or a convolution (height, width, inputs, filters), initialised as He does."""
    kernel = rng.standard_normal(shape) * np.sqrt(gain / np.prod(shape[:-1]))
    return {"kernel": kernel.astype(np.float32), "bias": np.zeros(shape[-1], np.float32)}


def apply_layer(layer: Parameters, x: Tensor) -> Tensor:
    """A 1x1 convolution also takes plain rows, on which it is several times quicker."""
    kernel = layer["kernel"]
    if 2 in (len(kernel.shape), len(x.shape)):
        return ops.matmul(x, ops.reshape(kernel, kernel.shape[-2:])) + layer["bias"]
    return ops.conv(x, kernel, padding="same", data_format="channels_last") + layer["bias"]


def train(
    loss: Callable[[Any, list[Tensor]], Tensor],
    parameters: Any,
    draw: Callable[[], list[np.ndarray]],
    steps: int,
    rate: float,
) -> Any:
    """Minimise `loss(parameters, batch)` with Adam, on batches from `draw`. No global random state is touched."""

    class Objective(keras.Model):
        def __init__(self) -> None:
            super().__init__(dtype="float32")
            self.values = [self.add_weight(shape=part.shape, initializer="zeros") for part in tree.flatten(parameters)]
            self.built = True

        def call(self, batch: list[Tensor]) -> Tensor:
            current = tree.pack_sequence_as(parameters, [ops.convert_to_tensor(value) for value in self.values])
            return ops.reshape(loss(current, list(batch)), (1,))

        def compute_loss(self, x: Any = None, y: Any = None, y_pred: Any = None, *args: Any, **kwargs: Any) -> Tensor:
            return y_pred[0]

    objective = Objective()
    objective.set_weights(tree.flatten(parameters))
    schedule = keras.optimizers.schedules.CosineDecay(rate, steps)
    objective.compile(keras.optimizers.Adam(schedule, global_clipnorm=5.0), jit_compile=False, auto_scale_loss=False)
    for _ in range(steps):
        objective.train_on_batch(tuple(draw()))
    return tree.pack_sequence_as(parameters, to_numpy([value.value for value in objective.values]))


def fit_probe(values: np.ndarray, labels: np.ndarray) -> tuple[Parameters, np.ndarray]:
    """A softmax layer, and its readings of each row when trained without that row."""
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import cross_val_predict

    spread, regression = max(float(values.std()), 1e-9), LogisticRegression(C=0.3, max_iter=200)
    with bounded_iterations():
        unseen = cross_val_predict(regression, values / spread, labels, cv=3, method="predict_proba")
        regression.fit(values / spread, labels)
    kernel, bias = regression.coef_.T / spread, regression.intercept_
    if len(bias) == 1:  # For two classes, scikit-learn keeps only the second one's logit.
        kernel, bias = np.hstack([0 * kernel, kernel]), np.append(0, bias)
    return {"kernel": kernel.astype(np.float32), "bias": bias.astype(np.float32)}, unseen
