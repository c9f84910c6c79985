"""GraN: gradient norms (Lust and Condurache, ESANN 2020)."""

from dataclasses import dataclass

import numpy as np
from keras import ops

from guard import backend
from guard.backend import Tensor
from guard.detectors.base import Detector, State
from guard.detectors.registry import register
from guard.hooks import Site
from guard.parts.doubt import log_odds
from guard.parts.features import flattened
from guard.parts.heads import Regression
from guard.parts.squeezers import blurred
from guard.run import Run
from guard.specs import require_range


@register
@dataclass(frozen=True)
class GradientNorms(Detector):
    """Logistic regression on the size of each layer's gradient, for the predicted class on a smoothed copy.

    A weight gradient is an outer product of a layer's values and the next one's errors, so the evidence is the log
    norms of those factors: the loss's slope, each layer's bias gradient, and its values.

    Options:
        sigma: Of the blur, in pixels. Inputs that are not images stay as they are.
    """

    sigma: float = 0.6
    name = "gran"
    head = Regression()
    needs_layers = needs_numbers = True
    needs = "clean data, attacks"
    cost = "one more pass, forward and back"

    def __post_init__(self) -> None:
        require_range("gran:sigma", self.sigma, 0.1, 5)

    def evidence(self, state: State, run: Run) -> Tensor:
        subject, taps = run.subject, [run.subject.anatomy.by_name[name] for name in state["layers"]]
        inputs = run.inputs_from([blurred(run.unit, self.sigma)]) if subject.takes_images else run.inputs
        edges = np.cumsum([0, *(tap.shape[-1] for tap in taps)]).tolist()
        spans = {tap.site: (tap, slice(*edges[at : at + 2])) for at, tap in enumerate(taps)}

        def lead(biases: Tensor) -> tuple[Tensor, list[Tensor]]:
            def nudge(site: Site, output: Tensor) -> Tensor:
                if site not in spans:
                    return output
                (tap, span), ones = spans[site], [1] * (len(output.shape) - 2)
                shape = (-1, tap.shape[-1], *ones) if tap.channels_first else (-1, *ones, tap.shape[-1])
                return output + ops.cast(ops.reshape(biases[:, span], shape), output.dtype)

            again = subject.run(run.weights, inputs, state["layers"], nudge)
            odds = log_odds(again.logits, run.predicted)
            return odds, [odds, *(_log_size(values) for values in again.layers.values())]

        zeros = ops.tile(ops.zeros_like(run.logits[:, :1]), (1, edges[-1]))
        slopes, (odds, *values) = backend.gradient(lead, zeros)
        errors = [_log_size(slopes[:, span]) for _, span in spans.values()]
        return ops.stack([ops.log_sigmoid(-odds), ops.sigmoid(-odds), *errors, *values], axis=1)


def _log_size(x: Tensor) -> Tensor:
    return ops.log(ops.mean(ops.abs(flattened(x)), axis=1) + 1e-8)
