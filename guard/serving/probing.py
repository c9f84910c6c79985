"""Notice streams of near-identical images, which black-box attacks need (Blacklight: Li et al., USENIX Security 2022).

An image is coarsely quantised, every short run of its values is hashed with a secret, and the largest hashes are its
fingerprint. Small changes leave most of them in place; different images share almost none. The check looks across
requests and clients, so it stands apart from the verdict, which depends on one input alone.
"""

import hashlib
import threading

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from prometheus_client import Counter

from guard.errors import OptionError
from guard.wrapper import Guard

_STEP, _HASHES, _MATCHES = 50, 50, 25
_PROBES = Counter("guard_probing_inputs", "Inputs nearly identical to a recent one, exact retries aside.", ["model"])


class ProbeWatch:
    """Remembers the last `history` images, in about 1 kB each."""

    def __init__(self, history: int = 50_000, seed: int | None = None) -> None:
        rng = np.random.default_rng(seed)
        self._multipliers = rng.integers(2**63, size=50, dtype=np.uint64) * np.uint64(2) + np.uint64(1)
        self._salt = int(rng.integers(_STEP // 4, 3 * _STEP // 4))
        self._fingerprints = np.zeros((history, _HASHES), np.uint64)
        self._digests: list[bytes] = [b""] * history
        self._answers: dict[bytes, bool] = {}
        self._owners = np.zeros(2 * history * _HASHES, np.int32)  # By hash, the latest image that had it.
        self._next, self._lock = 0, threading.Lock()

    def check(self, images: np.ndarray) -> np.ndarray:
        """Which of these 8-bit, channels-last images nearly repeat an earlier one. A retry gets its first answer."""
        return np.array([self._check(image) for image in images], bool)

    def any_in(self, guard: Guard, batch: list[np.ndarray]) -> bool:
        """`check` for a guard's inputs, counted in `guard_probing_inputs_total`."""
        inputs = require_images(guard).calibration.inputs
        images, invalid = inputs.field.admit(batch[inputs.primary])
        probes = int(self.check(inputs.field.to_levels(images[~invalid])).sum())
        _PROBES.labels(guard.name).inc(probes)
        return probes > 0

    def _check(self, image: np.ndarray) -> bool:
        digest, fingerprint = hashlib.sha256(image.tobytes()).digest()[:16], self._fingerprint(image)
        places = fingerprint % np.uint64(len(self._owners))
        with self._lock:
            if digest in self._answers:
                return self._answers[digest]
            candidates = self._fingerprints[np.unique(self._owners[places])]
            probing = bool((candidates[:, :, None] == fingerprint).sum(axis=(1, 2)).max() > _MATCHES)
            slot, self._next = self._next, (self._next + 1) % len(self._digests)
            self._answers.pop(self._digests[slot], None)
            self._digests[slot], self._answers[digest] = digest, probing
            self._fingerprints[slot] = np.pad(fingerprint, (0, _HASHES - len(fingerprint)))
            self._owners[places] = slot
        return probing

    def _fingerprint(self, image: np.ndarray) -> np.ndarray:
        coarse = (image.ravel().astype(np.uint64) + np.uint64(self._salt)) // np.uint64(_STEP) + np.uint64(1)
        # Gray images have fewer distinct runs, and need longer ones to tell them apart.
        run = 50 if image.shape[2] == 1 else 30
        sums = sliding_window_view(coarse, run) @ self._multipliers[:run]
        return np.unique((sums ^ (sums >> np.uint64(31))) * self._multipliers[0])[-_HASHES:]


def require_images(guard: Guard) -> Guard:
    if (kind := guard.calibration.inputs.field.kind) != "image":
        raise OptionError(f"The probing check compares images, and this model takes {kind}.")
    return guard
