"""Attacks that need no gradient: try random changes, and keep those that hurt the right class."""

from collections.abc import Callable

import numpy as np

from calibrate.attacks.target import Origins, Target, lead_of


def random_search(
    target: Target,
    origins: Origins,
    propose: Callable[[np.ndarray], np.ndarray],
    tries: int,
    *,
    stop_early: bool = True,
) -> np.ndarray:
    best = origins.unit.copy()
    lead = np.full(len(origins), np.inf)
    for _ in range(tries):
        rows = np.flatnonzero((lead > 0) | (not stop_early))
        if not len(rows):
            break
        proposal = propose(best)[rows]
        found = lead_of(target.logits(origins[rows], proposal), origins.labels[rows])
        better = found < lead[rows]
        best[rows[better]], lead[rows[better]] = proposal[better], found[better]
    return best


def substituted(target: Target, origins: Origins, share: float, tries: int, rng: np.random.Generator) -> np.ndarray:
    """Replace at most `share` of each row's values by values from the same place in other rows."""
    flat = origins.unit.reshape(len(origins), -1)
    most, rows = max(1, round(share * flat.shape[1])), np.arange(len(flat))

    def propose(best: np.ndarray) -> np.ndarray:
        proposal = best.reshape(flat.shape).copy()
        changed = proposal != flat
        spent = changed.sum(axis=1) >= most
        undone = (rng.random(flat.shape) * changed).argmax(axis=1)[spent]
        proposal[rows[spent], undone] = flat[rows[spent], undone]
        places = rng.integers(flat.shape[1], size=len(flat))
        proposal[rows, places] = flat[rng.integers(len(flat), size=len(flat)), places]
        return proposal.reshape(best.shape)

    return random_search(target, origins, propose, tries)
