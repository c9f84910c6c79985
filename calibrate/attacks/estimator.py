"""A `Target` as an ART classifier. Its gradients are compiled, and it works on every Keras backend."""

import warnings
from typing import Any

import numpy as np
from scipy.special import log_softmax

from calibrate.attacks.target import Origins, Target

with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # ART warns on import where PyTorch is absent.
    from art.attacks import evasion
    from art.estimators.classification.classifier import ClassGradientsMixin, ClassifierMixin
    from art.estimators.estimator import BaseEstimator, LossGradientsMixin, NeuralNetworkMixin

__all__ = ["Estimator", "evasion"]


class Estimator(ClassGradientsMixin, ClassifierMixin, LossGradientsMixin, NeuralNetworkMixin, BaseEstimator):
    """Answers in logits, since a saturated softmax hides the way to the boundary.

    ART passes only the attacked input around, so a model's other inputs are those of the first origin.
    With `candidates`, it answers for only that many classes: the likeliest for the first origin.
    """

    def __init__(self, target: Target, origins: Origins, candidates: int = 0) -> None:
        low, high = np.minimum(origins.unit.min(), 0), np.maximum(origins.unit.max(), 1)
        super().__init__(model=None, clip_values=(float(low), float(high)), channels_first=False)
        self._target, self._first, self._classes = target, origins[:1], np.arange(target.classes)
        if 0 < candidates < target.classes:
            self._classes = np.argsort(-target.logits(self._first, self._first.unit)[0])[:candidates]
        self.nb_classes = len(self._classes)

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self._first.unit.shape[1:]

    def predict(self, x: np.ndarray, batch_size: int = 0, **kwargs: Any) -> np.ndarray:
        return self._target.logits(self._context(x), x)[:, self._classes]

    def compute_loss(self, x: np.ndarray, y: np.ndarray, reduction: str = "none", **kwargs: Any) -> np.ndarray:
        losses = -(log_softmax(self.predict(x).astype(np.float64), axis=1) * y).sum(axis=1)
        return losses if reduction == "none" else getattr(losses, reduction)()

    def loss_gradient(self, x: np.ndarray, y: np.ndarray, **kwargs: Any) -> np.ndarray:
        return -self._target.slope(self._context(x), x, self._classes[y.argmax(axis=1)])[0]

    def class_gradient(self, x: np.ndarray, label: Any = None, **kwargs: Any) -> np.ndarray:
        wanted = np.arange(self.nb_classes)[None] if label is None else np.reshape(label, (-1, 1))
        classes = np.broadcast_to(self._classes[wanted], (len(x), wanted.shape[1]))
        repeated = np.repeat(x, classes.shape[1], axis=0)
        gradients, _ = self._target.slope(self._context(repeated), repeated, classes.ravel(), sharpness=0)
        return gradients.reshape(*classes.shape, *x.shape[1:])

    def fit(self, *args: Any, **kwargs: Any) -> None:
        raise NotImplementedError("Attacks never train the model.")

    def get_activations(self, *args: Any, **kwargs: Any) -> np.ndarray:
        raise NotImplementedError("No attack in the catalogue reads hidden layers.")

    def _context(self, x: np.ndarray) -> Origins:
        return self._first if len(self._first.batch) == 1 else self._first[np.zeros(len(x), int)]
