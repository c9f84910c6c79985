"""The training examples that every detector's head learns from, made a batch at a time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import cycle

import numpy as np

from calibrate.attacks.mixture import Mixture
from calibrate.attacks.target import Origins, Target
from calibrate.data.dataset import Dataset
from calibrate.progress import Progress
from guard.backend import concatenate
from guard.detectors.base import Pilot
from guard.errors import DataError
from guard.parts.harmless import as_jpeg, changed_at_random
from guard.parts.heads import HARMLESS

_ATTACK_BATCH = 32
_ATTACKS_WANTED, _MOST_ATTACKED_VALUES = 3000, 2**25
_SURVIVES_JPEG = ("iterated", "long", "one-step", "smooth")
_MOST_PILOT_ROWS = 640
_PILOT_PLAN = ("iterated", "minimal", "iterated", "one-step", "iterated", "smooth", "iterated", "minimal")


@dataclass(frozen=True)
class Examples:
    batch: list[np.ndarray]
    kind: str
    """`HARMLESS`, or a family of attacks."""


class Workshop:
    """Makes examples from the rows of one data set."""

    def __init__(
        self, target: Target, data: Dataset, reference: np.ndarray, rng: np.random.Generator, progress: Progress
    ) -> None:
        self._target, self._data, self._reference, self._progress = target, data, reference, progress
        # Apart, so that the examples are the same whether or not some detector asks for the pilot.
        self._pilot_rng, self._rng = rng.spawn(2)

    def origins(self, rows: np.ndarray) -> Origins:
        return attackable(self._target, self._data, rows)[0]

    def _mixture(self, rng: np.random.Generator) -> Mixture:
        origins = self.origins(self._reference[: 2 * _ATTACK_BATCH])
        if not len(origins):
            raise DataError("The model gets none of the sampled inputs right, so there is nothing to attack.")
        return Mixture(self._target, origins, rng)

    @cached_property
    def pilot(self) -> Pilot:
        """Attacks on reference inputs, of the kinds that are hardest to tell from clean ones."""
        mixture = self._mixture(self._pilot_rng)
        families = [name for name in _PILOT_PLAN if name in mixture.families] or list(mixture.families)
        rows = self._reference[: int(np.clip(_MOST_ATTACKED_VALUES // self._data.row_size, 64, _MOST_PILOT_ROWS))]
        pairs = []
        chunks = self._data.chunks(rows, min(_ATTACK_BATCH, math.ceil(len(rows) / len(families))))
        for chunk, family in zip(self._progress.over(chunks, "First attacks"), cycle(families)):
            origins = self.origins(chunk)
            for unit in mixture.attack(family, origins) if len(origins) else ():
                delivered = self._target.delivered(origins, unit)
                fooling = self._target.fooled(origins, delivered)
                pairs.append([origins.batch, delivered, fooling, np.full(len(origins), family)])
        return Pilot(*concatenate(pairs))

    def examples(self, rows: np.ndarray) -> Iterator[Examples]:
        """Harmlessly changed copies and attacks. Attacks get the same changes, or JPEG would come to mean safe."""
        images, mixture = self._target.field.kind == "image", self._mixture(self._rng)
        # Large inputs mean a costly model, and each attack on one shows more texture.
        wanted = min(_ATTACKS_WANTED, _MOST_ATTACKED_VALUES / self._data.row_size)
        rounds = int(np.clip(round(wanted / len(rows)), 1, 3))
        # Smaller batches when rows are few, so that every family gets a turn.
        size = int(np.clip(rounds * len(rows) // 40, 8, _ATTACK_BATCH if images else 4 * _ATTACK_BATCH))
        chunks = [chunk for _ in range(rounds) for chunk in self._data.chunks(self._rng.permutation(rows), size)]
        plan = list(zip(chunks, mixture.schedule(len(chunks)), strict=True))
        for chunk, family in self._progress.over(plan, "Attacking and learning"):
            origins = self.origins(chunk)
            if not len(origins):
                continue
            if images:
                yield Examples(self._kept(origins, changed_at_random(origins.unit, self._rng), fooling=False), HARMLESS)
            for unit in mixture.attack(family, origins):
                yield Examples(self._kept(origins, unit, fooling=True), family)
                if images:
                    yield Examples(self._disguised(origins, unit, family), family)

    def _disguised(self, origins: Origins, unit: np.ndarray, family: str) -> list[np.ndarray]:
        """Two fifths of the attacks after any harmless change. JPEG hides them best, so it may get another tenth."""
        mixed, compressed = math.ceil(0.4 * len(origins)), round(0.1 * len(origins)) * (family in _SURVIVES_JPEG)
        some = self._rng.permutation(len(origins))[: mixed + compressed]
        rounded = self._target.rounded(origins[some], unit[some])
        saved = [as_jpeg(image, int(self._rng.integers(72, 96))) for image in rounded[mixed:]]
        changed = np.array([*changed_at_random(rounded[:mixed], self._rng), *saved], np.float32)
        return self._kept(origins[some], changed, fooling=True)

    def _kept(self, origins: Origins, unit: np.ndarray, *, fooling: bool) -> list[np.ndarray]:
        delivered = self._target.delivered(origins, unit)
        wanted = self._target.fooled(origins, delivered) == fooling
        return [part[wanted] for part in delivered]


def attackable(target: Target, data: Dataset, rows: np.ndarray) -> tuple[Origins, np.ndarray]:
    """The rows that the model gets right, and their numbers. With no labels, its answers count as right."""
    batch = data.valid(rows)
    predicted = target.subject.logits(batch).argmax(axis=1)
    right = np.ones(len(rows), bool) if data.labels is None else predicted == data.labels[rows]
    return target.origins(batch, predicted)[right], rows[right]
