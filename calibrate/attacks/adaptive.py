"""An attacker who holds a calibration, and descends through the guard's own scoring function."""

from dataclasses import dataclass

import numpy as np
from keras import ops

from calibrate.attacks.descent import norms
from calibrate.attacks.target import Origins, Target, lead_of
from guard import backend
from guard.backend import Tensor
from guard.decision import Decision
from guard.run import top_class
from guard.scorer import Scorer

_MARGINS = (0.5, 3.0, 8.0)
"""How far past the boundary to aim. Too near looks unsure, and too far looks crafted."""


class Insider:
    """The gradient of the suspicion that a calibration gives."""

    def __init__(self, scorer: Scorer, decision: Decision) -> None:
        self._scorer, self._decision = scorer, decision
        self._compiled = scorer.subject.compile(self._slope_at)

    def slope(self, origins: Origins, unit: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The gradient and the suspicion."""
        inputs = self._scorer.subject.inputs
        arguments = self._scorer.arguments(
            inputs.with_primary(origins.batch, inputs.field.as_delivered(unit, origins.unit))
        )
        gradient, suspicion = self._compiled(inputs.with_primary(arguments, unit.astype(np.float32)))
        return np.nan_to_num(gradient), suspicion

    def _slope_at(self, weights: list[Tensor], arguments: list[Tensor]) -> tuple[Tensor, Tensor]:
        inputs, count = self._scorer.subject.inputs, len(self._scorer.subject.inputs.fields)

        def suspicion(unit: Tensor) -> tuple[Tensor, Tensor]:
            # A filter that ran outside the graph is taken to pass gradients unchanged.
            passed = unit - ops.stop_gradient(unit)
            filtered = [x + passed if x.shape[1:] == unit.shape[1:] else x for x in arguments[count:]]
            batch = inputs.with_primary(arguments[:count], inputs.field.differentiable(unit, ops))
            _, logits, scores = self._scorer.in_one_graph(weights, [*batch, *filtered])
            # A soft maximum presses on every detector that is near the top, not only on the highest.
            smooth = ops.logsumexp(self._decision.surprise(scores, ops), axis=1)
            return smooth, self._decision.suspicion(scores, top_class(logits), ops)

        return backend.gradient(suspicion, arguments[inputs.primary])


@dataclass(frozen=True)
class Adaptive:
    """A joint loss, then Orthogonal PGD (Bryniarski et al., ICLR 2022) from where that ends.

    For each input it keeps the least suspicious 8-bit image that fooled the model at any step.
    """

    insider: Insider
    eps: float
    steps: int = 120

    def __call__(self, target: Target, origins: Origins, rng: np.random.Generator) -> np.ndarray:
        low = np.maximum(origins.unit - self.eps, np.minimum(origins.unit, 0))
        high = np.minimum(origins.unit + self.eps, np.maximum(origins.unit, 1))
        best, least = origins.unit.copy(), np.full(len(origins), np.inf)
        unit, velocity = origins.unit, np.zeros_like(origins.unit)
        for step in range(self.steps):
            progress = step / self.steps
            arrived = target.rounded(origins, unit)
            fooling, logits = target.slope(origins, arrived, origins.labels)
            hiding, suspicion = self.insider.slope(origins, arrived)
            lead = lead_of(logits, origins.labels)
            better = (lead < 0) & (suspicion < least)
            best[better], least[better] = arrived[better], suspicion[better]
            fooling, hiding = fooling / norms(fooling, 2), hiding / norms(hiding, 2)
            short = origins.per_row(lead > -_MARGINS[int(progress * 2 * len(_MARGINS)) % len(_MARGINS)])
            if progress < 0.5:
                direction = hiding + 1.5 * short * fooling
            else:
                overlap = (fooling * hiding).reshape(len(unit), -1).sum(axis=1)
                along, other = np.where(short, fooling, hiding), np.where(short, hiding, fooling)
                direction = along - origins.per_row(np.minimum(overlap, 0)) * other
            velocity = 0.75 * velocity + direction / norms(direction, 2)
            # Along the gradient itself: its sign would leave the very texture that detectors look for.
            length = self.eps * np.sqrt(unit[0].size) * (0.07 * (1 - progress) + 0.01)
            unit = np.clip(unit - length * velocity / norms(velocity, 2), low, high)
        return np.where(origins.per_row(np.isfinite(least)), best, unit)
