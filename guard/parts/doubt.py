"""Measures of a model's doubt, from logits. Unlike those from a rounded softmax, they never saturate."""

from keras import ops

from guard.backend import Tensor
from guard.parts.features import picked

_MOST_LOGITS = 32


def log_odds(logits: Tensor, marked: Tensor) -> Tensor:
    """log(p / (1 - p)) of the marked class."""
    return picked(logits, marked) - ops.logsumexp(logits - 1e9 * marked, axis=-1)


def entropy(logits: Tensor) -> Tensor:
    return -ops.sum(ops.softmax(logits) * ops.log_softmax(logits), axis=-1)


def ranked(logits: Tensor) -> Tensor:
    """The largest logits, falling."""
    return ops.top_k(logits, min(_MOST_LOGITS, logits.shape[1]))[0]


def logit_rows(logits: Tensor) -> Tensor:
    """The ranked logits, and where classes are few, each class's own too."""
    return ops.concatenate([ranked(logits), *([logits] if logits.shape[1] <= _MOST_LOGITS else [])], axis=1)
