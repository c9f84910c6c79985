"""The attacks that calibration trains on: many families, each at many strengths, in few gradient steps.

A learned head misses kinds of attack that it never saw, so breadth matters more here than fidelity to any paper.
"""

from collections.abc import Callable

import numpy as np
from scipy.ndimage import rotate, shift

from calibrate.attacks.descent import Descent, norms, patched, smoothed, square_masks, steepest
from calibrate.attacks.search import random_search, substituted
from calibrate.attacks.target import Origins, Target, lead_of, other_classes

Family = Callable[[Origins], list[np.ndarray]]
"""One or more changed copies of the origins. The caller keeps those that fool the model."""

_SHARP = 20.0


class Mixture:
    def __init__(self, target: Target, pilot: Origins, rng: np.random.Generator) -> None:
        self._target, self._rng = target, rng
        kind, self._weakest, self._strongest = target.field.kind, 0.0, 0.0
        if kind != "tokens":
            gradient, logits = target.slope(pilot, pilot.unit, pilot.labels)
            kind = kind if gradient.any() else "tokens"
            # By linear extrapolation, the L-infinity distance from a typical input to the nearest boundary.
            reach = float(np.median(lead_of(logits, pilot.labels) / norms(gradient, 1).ravel()))
            self._strongest = float(np.clip(4 * reach, 0.14, 0.5))
            self._weakest = float(np.clip(0.7 * reach, 1 / 255, self._strongest / 4))
        self.families: dict[str, tuple[float, Family]] = {"substitution": (1, self._substitution)}
        if kind != "tokens":
            self.families = {
                "iterated": (30, self._iterated),
                "long": (3, self._long),
                "minimal": (17, self._minimal),
                "one-step": (11, self._one_step),
                "sparse": (9, self._sparse),
                "boundary": (7, self._boundary),
            }
        if kind == "image":
            self.families |= {
                "smooth": (8, self._smooth),
                "patch": (4, self._patch),
                "geometric": (5, self._geometric),
                "blocks": (6, self._blocks),
            }

    def schedule(self, count: int) -> list[str]:
        """A family for each of `count` batches, in proportion to their shares even when the count is small."""
        shares = np.array([share for share, _ in self.families.values()])
        picks = np.searchsorted(np.cumsum(shares) / shares.sum(), (np.arange(count) + 0.5) / count)
        return [list(self.families)[pick] for pick in self._rng.permutation(picks)]

    def attack(self, family: str, origins: Origins) -> list[np.ndarray]:
        return self.families[family][1](origins)

    def _radii(self, origins: Origins, order: float = np.inf, *, boost: float = 1) -> np.ndarray:
        """Log-uniform, leaning to the weak end, where detection is hard."""
        spread = self._rng.random(len(origins)) ** 1.3
        radii = boost * self._weakest * (self._strongest / self._weakest) ** spread
        if order == np.inf:
            return radii
        return radii * np.sqrt(origins.unit[0].size) * self._rng.uniform(0.35, 0.8, len(origins))

    def _descent(self, origins: Origins, order: float, steps: int) -> Descent:
        rng, count, radii = self._rng, len(origins), self._radii(origins, order)
        goals = other_classes(origins.labels, self._target.classes, rng)
        return Descent(
            order,
            radii,
            step=radii * np.minimum(1, rng.uniform(1.5, 5, count) / min(steps, 12)),
            momentum=np.where(rng.random(count) < 0.25, 0.9, 0),
            sharpness=np.where(rng.random(count) < 0.3, _SHARP, 1),
            goals=np.where(rng.random(count) < 0.2, goals, origins.labels),
        )

    def _by_norm(self, origins: Origins, attack: Callable[[Origins, float], list[np.ndarray]]) -> list[np.ndarray]:
        """Half of the rows in L-infinity, and half in L2."""
        half = (len(origins) + 1) // 2
        halves = [attack(part, order) for part, order in ((origins[:half], np.inf), (origins[half:], 2)) if len(part)]
        return [np.concatenate(copies) for copies in zip(*halves, strict=True)]

    def _iterated(self, origins: Origins, steps: int = 9, early: int = 3) -> list[np.ndarray]:
        def attack(part: Origins, order: float) -> list[np.ndarray]:
            descent = self._descent(part, order, steps)
            jump = part.per_row(descent.radius * (self._rng.random(len(part)) < 0.4) * (order == np.inf))
            path = descent.path(self._target, part, steps, jump * self._rng.uniform(-1, 1, part.unit.shape))
            return [unit for step, unit in enumerate(path, 1) if step in (early, steps)]

        return self._by_norm(origins, attack)

    def _long(self, origins: Origins) -> list[np.ndarray]:
        return self._iterated(origins, steps=32, early=16)

    def _one_step(self, origins: Origins) -> list[np.ndarray]:
        gradient, _ = self._target.slope(origins, origins.unit, origins.labels)
        steps = [origins.per_row(self._radii(origins, n)) * steepest(gradient, n) for n in (np.inf, np.inf, 2)]
        return [origins.unit - step for step in steps]

    def _minimal(self, origins: Origins) -> list[np.ndarray]:
        """Newton steps to just past the nearest boundary, as DeepFool and Carlini-Wagner end up."""

        def attack(part: Origins, order: float) -> list[np.ndarray]:
            unit, rows = part.unit.copy(), np.arange(len(part))
            overshoot = np.exp(self._rng.uniform(np.log(0.05), np.log(2), len(part)))
            for _ in range(6):
                active = part[rows]
                arrived = self._target.rounded(active, unit[rows])
                gradient, logits = self._target.slope(active, arrived, active.labels, _SHARP)
                lead = lead_of(logits, active.labels)
                gradient = gradient * np.where(gradient > 0, arrived > 0, arrived < 1)
                direction = steepest(gradient, order)
                length = active.per_row((lead + overshoot[rows]) * (lead > 0)) / norms(gradient * direction, 1)
                unit[rows] -= np.clip(length * direction, -self._strongest * 2, self._strongest * 2)
                if not len(rows := rows[lead > 0]):
                    break
            return [unit]

        return self._by_norm(origins, attack)

    def _boundary(self, origins: Origins) -> list[np.ndarray]:
        """Bisect towards the boundary along a noisy direction, as decision-based attacks do."""
        gradient, _ = self._target.slope(origins, origins.unit, origins.labels, _SHARP)
        noise = steepest(self._rng.standard_normal(gradient.shape), 2)
        direction = steepest(
            noise * origins.per_row(self._rng.uniform(0.5, 6, len(origins))) - steepest(gradient, 2), 2
        )
        direction *= np.sqrt(direction[0].size)
        low, high = np.full(len(origins), np.log(self._weakest / 2)), np.full(len(origins), np.log(2 * self._strongest))
        for _ in range(8):
            middle = (low + high) / 2
            trial = self._target.delivered(origins, origins.unit + origins.per_row(np.exp(middle)) * direction)
            crossed = self._target.fooled(origins, trial)
            low, high = np.where(crossed, low, middle), np.where(crossed, middle, high)
        return [origins.unit + origins.per_row(np.exp(high)) * direction]

    def _sparse(self, origins: Origins) -> list[np.ndarray]:
        """Push the few most salient values far, and stop once the class changes."""
        rng, count, size = self._rng, len(origins), origins.unit[0].size
        unit = origins.unit.copy()
        per_step = np.ceil(np.exp(rng.uniform(0, np.log(max(2, size / 100)), count))).astype(int)
        reach = origins.per_row(np.where(rng.random(count) < 0.5, 1, rng.uniform(0.15, 0.7, count)))
        only_up = origins.per_row(rng.random(count) < 0.4)
        whole_pixels = origins.per_row((rng.random(count) < 0.4) & (self._target.field.kind == "image"))
        for _ in range(5):
            gradient, logits = self._target.slope(origins, unit, origins.labels)
            move = np.clip(unit - reach * np.sign(gradient), 0, 1) - unit
            move = np.where(only_up, np.maximum(move, 0), move)
            gain = -gradient * move
            gain = np.where(whole_pixels, gain.sum(axis=-1, keepdims=True), gain)
            cut = np.sort(gain.reshape(count, -1), axis=1)[np.arange(count), -np.minimum(per_step, size)]
            pending = origins.per_row(lead_of(logits, origins.labels) > 0)
            unit += move * (gain >= origins.per_row(cut)) * (gain > 0) * pending
        return [unit]

    def _smooth(self, origins: Origins) -> list[np.ndarray]:
        copies = []
        for part in filter(len, (origins[: len(origins) // 2], origins[len(origins) // 2 :])):
            radii = np.minimum(self._radii(part, boost=3), 0.5) + 4 / 255
            direction = smoothed(self._rng.uniform(0.7, 2.5), luminance=self._rng.random() < 0.5)
            copies.append(Descent(np.inf, radii, radii / 2, 0.5, direction=direction).end(self._target, part, 6))
        return [np.concatenate(copies)]

    def _patch(self, origins: Origins) -> list[np.ndarray]:
        return [patched(self._target, origins, self._rng.uniform(0.01, 0.1, len(origins)), 6, self._rng)]

    def _geometric(self, origins: Origins) -> list[np.ndarray]:
        def moved(image: np.ndarray) -> np.ndarray:
            fill = self._rng.choice(["constant", "nearest"], p=[0.7, 0.3])
            offset = np.rint(self._rng.uniform(-0.12, 0.12, 2) * image.shape[:2])
            angle = self._rng.choice([-1, 1]) * self._rng.uniform(15, 65)
            shifted = shift(image, (*offset, 0), order=0, mode=fill)
            return np.clip(rotate(shifted, angle, reshape=False, order=self._rng.choice([1, 3]), mode=fill), 0, 1)

        return [random_search(self._target, origins, lambda _: np.stack([moved(x) for x in origins.unit]), 3)]

    def _blocks(self, origins: Origins) -> list[np.ndarray]:
        """Stripes, then squares, at the edge of the allowed change, as score-based attacks make them."""
        rng, (count, _, width, channels) = self._rng, origins.unit.shape
        radii = origins.per_row(self._strongest * rng.uniform(0.2, 1, count))
        stripes = origins.unit + radii * rng.choice([-1, 1], (count, 1, width, channels))

        def propose(best: np.ndarray) -> np.ndarray:
            masks = square_masks(best.shape, np.exp(rng.uniform(np.log(0.01), np.log(0.6), count)), rng)
            square = origins.unit + radii * rng.choice([-1, 1], (count, 1, 1, channels))
            return np.clip(np.where(masks, square, stripes if np.array_equal(best, origins.unit) else best), 0, 1)

        return [random_search(self._target, origins, propose, 14)]

    def _substitution(self, origins: Origins) -> list[np.ndarray]:
        return [substituted(self._target, origins, self._rng.uniform(0.1, 0.4), 30, self._rng)]
