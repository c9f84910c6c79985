"""The detector contract.

Calibration calls `prepare`, `collect` and `fit` on clean reference inputs, then fits the `head` on the `evidence` of
other inputs. In service only `evidence` and `score` run, inside the model's compiled function.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
from keras import ops

from guard.backend import Tensor
from guard.errors import DataError
from guard.parts.heads import Head, Lessons, Maximum
from guard.run import Run, Subject
from guard.specs import options_of

State = dict[str, Any]
"""Plain data: dicts, lists, numbers, text and arrays. Inside the graph, the arrays arrive as tensors.

Three keys are special. `layers` lists the layers to tap, `notes` holds sentences for the user, and saving sets
`built_in`.
"""


class Pilot(NamedTuple):
    """Attacks on reference inputs, row for row beside their originals, as model inputs."""

    clean: list[np.ndarray]
    attacked: list[np.ndarray]
    fooling: np.ndarray
    families: np.ndarray


@dataclass(frozen=True)
class Reference:
    """The clean inputs that a detector may learn from."""

    subject: Subject
    sample: list[np.ndarray]
    """As many of them as fit in a bounded amount of memory, as model inputs."""
    labels: np.ndarray
    """The user's labels, or else the model's predictions. The sample and the collected rows share their order."""
    rng: np.random.Generator
    attacked: Callable[[], Pilot]
    """Made on the first call, and shared between detectors."""

    @property
    def unit(self) -> np.ndarray:
        """The sample's primary input, in unit space."""
        spec = self.subject.inputs
        return spec.field.to_unit(self.sample[spec.primary])

    def batch(self, size: int) -> list[np.ndarray]:
        """Random rows of the sample, followed by their labels."""
        picks = self.rng.integers(len(self.sample[0]), size=size)
        return [*(part[picks] for part in self.sample), self.labels[picks].astype(np.int32)]

    def learnable(self, detector: str, most: int | None = None) -> np.ndarray:
        """Of the first `most` rows, those whose class has enough rows for a classifier and its cross-validation."""
        labels = self.labels[:most]
        rows = np.flatnonzero(np.bincount(labels)[labels] >= 3)
        if len(np.unique(labels[rows])) < 2 or len(rows) < len(labels) / 2:
            raise DataError(
                f"The detector {detector!r} learns the classes, and needs about 15 inputs of each. Bring more data, "
                "or choose fusion, lid or mahalanobis."
            )
        return rows


class Detector(ABC):
    """A way to tell attacked inputs from clean ones. Its options are the keyword arguments of `__init__`.

    An instance holds only those options, as attributes of the same names. All that it learns goes into its state.
    """

    name: ClassVar[str]
    needs_images: ClassVar[bool] = False
    needs_layers: ClassVar[bool] = False
    needs_numbers: ClassVar[bool] = False
    needs: ClassVar[str] = "clean data"
    cost: ClassVar[str] = "not stated"

    @property
    def head(self) -> Head:
        return Maximum()

    @property
    def most_rows(self) -> int | None:
        """How many of the collected rows `fit` wants, if not all."""
        return None

    @property
    def options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in options_of(type(self))}

    def refusal(self, subject: Subject) -> str | None:
        """Why this detector cannot work on the model, if so. Asked before any long work."""
        if self.needs_images and not subject.takes_images:
            return f"it examines images, and this model takes {subject.inputs.field.kind}"
        if self.needs_numbers and subject.inputs.field.kind == "tokens":
            return "it examines the input's values, and this model takes tokens"
        if self.needs_layers and not subject.anatomy.chosen:
            return "it reads hidden layers, and this model has none"
        return None

    def prepare(self, reference: Reference) -> State:
        """The first state: which layers to tap, and whatever can be learnt from inputs alone."""
        return {"layers": list(reference.subject.anatomy.chosen)} if self.needs_layers else {}

    def collect(self, state: State, run: Run) -> dict[str, Tensor]:
        """Reduced rows to keep from the reference sweep."""
        return {}

    def fit(self, state: State, rows: dict[str, np.ndarray], reference: Reference) -> State:
        """The state that `evidence` needs, from all collected rows."""
        return state

    def precomputes(self, state: State) -> bool:
        """Whether `precompute` must run. Such a detector cannot be exported."""
        return False

    def precompute(self, state: State, unit: np.ndarray) -> np.ndarray:
        """Work that cannot be a tensor operation. Its result arrives as `run.precomputed[name]`."""
        raise NotImplementedError

    @abstractmethod
    def evidence(self, state: State, run: Run) -> Tensor:
        """A few numbers for each input: (rows, k) for most heads. A row must depend on its own input alone."""

    def fit_head(self, state: State, lessons: Lessons) -> State:
        return {**state, "head": self.head.fit(lessons)}

    def score(self, state: State, evidence: Tensor) -> Tensor:
        """One number for each input; higher is more suspicious."""
        return self.head.score(state["head"], evidence)


class Cascade(Detector):
    """A detector that takes a costly second look, but only at inputs whose first score passes a stored gate.

    The final score is continuous across the gate, so rounding error cannot make a verdict jump.
    """

    share: float
    """The share of clean inputs that get the second look."""
    _STEEPNESS = 50.0

    @abstractmethod
    def looks_again(self, state: State) -> bool: ...

    @abstractmethod
    def second_evidence(self, state: State, run: Run) -> Tensor:
        """More evidence. This run has inputs, logits and `rerun`, but no layers."""

    def fit_head(self, state: State, lessons: Lessons) -> State:
        state = super().fit_head(state, lessons)
        if lessons.second_evidence is None:
            return state
        first = self.head.evaluate(state["head"], lessons.held_evidence)
        gate = float(np.quantile(first, 1 - self.share)) if self.share < 1 else -1e4
        return {**state, "gate": gate, "second_head": self.head.fit(lessons.with_second_look())}

    def score(self, state: State, evidence: Tensor) -> Tensor:
        """With a second look to come: above zero exactly where it is due, and final elsewhere."""
        first = super().score(state, evidence)
        return first - state["gate"] if self.looks_again(state) else first

    def second_score(self, state: State, evidence: Tensor, first_score: Tensor) -> Tensor:
        # Not max(x, 50 x): with oneDNN, TensorFlow rewrites that as a leaky ReLU, which is wrong for a slope over 1.
        ceiling = first_score + (self._STEEPNESS - 1) * ops.relu(first_score)
        return ops.minimum(ceiling, ops.softplus(self.head.score(state["second_head"], evidence)))
