"""An extra class for attacks (Grosse et al., 2017; Hosseini et al., 2017)."""

from dataclasses import dataclass

import numpy as np
from keras import ops

from guard.backend import Tensor
from guard.detectors.base import Detector, Reference, State
from guard.detectors.registry import register
from guard.errors import DataError
from guard.parts.features import layer_rows
from guard.parts.networks import apply_layer, new_layer
from guard.parts.retraining import BATCH, run_copy, tuned_copy, why_not_tunable
from guard.run import Run, Subject
from guard.specs import require_range

_WIDEST = 2048


@register
@dataclass(frozen=True)
class ExtraClass(Detector):
    """A copy of the model is tuned with one more class, for attacked inputs. The score is that class's log-odds.

    Options:
        steps: Training batches.
    """

    steps: int = 300
    name = "extra_class"
    needs = "clean data, attacks; labels help"
    cost = "one more pass"

    def __post_init__(self) -> None:
        require_range("extra_class:steps", self.steps, 1, 1_000_000)

    def refusal(self, subject: Subject) -> str | None:
        return why_not_tunable(subject)

    def prepare(self, reference: Reference) -> State:
        subject, pilot, rng = reference.subject, reference.attacked(), reference.rng
        last, fooling = subject.anatomy.chosen[-1], np.flatnonzero(pilot.fooling)
        if not len(fooling):
            raise DataError("No training attack changed the model's answer, so extra_class has nothing to learn from.")
        read = subject.compile(lambda weights, flat: layer_rows(subject.run(weights, flat, [last]), last, _WIDEST))
        features = read([part[:64] for part in reference.sample])
        gain = 1 / (float(np.linalg.norm(features, axis=1).mean()) + 1e-9)

        def draw() -> list[np.ndarray]:
            picks, extra = rng.choice(fooling, BATCH // 2), np.full(BATCH // 2, subject.anatomy.classes, np.int32)
            hostile = [*(part[picks] for part in pilot.attacked), extra]
            return [np.concatenate(pair) for pair in zip(reference.batch(BATCH // 2), hostile, strict=True)]

        def loss(run: Run, unit: State, targets: list[Tensor]) -> Tensor:
            odds = apply_layer(unit, gain * layer_rows(run, last, _WIDEST))
            logits = ops.concatenate([ops.log_softmax(run.logits), odds], axis=1)
            return ops.mean(ops.sparse_categorical_crossentropy(targets[0], logits, from_logits=True))

        copy = tuned_copy(subject, loss, draw, self.steps, [last], new_layer(rng, features.shape[1], 1))
        return {"copy": copy, "last": last, "gain": gain}

    def evidence(self, state: State, run: Run) -> Tensor:
        features = layer_rows(run_copy(state["copy"], run, [state["last"]]), state["last"], _WIDEST)
        return apply_layer(state["copy"]["extra"], state["gain"] * features)
