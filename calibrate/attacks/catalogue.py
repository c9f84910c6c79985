"""The attacks that users name. ART runs them wherever it has them.

Sizes are in unit space: a share of the pixel range, or of each feature's usual range.
"""

import random
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from typing import Any, ClassVar

import numpy as np

from calibrate.attacks.descent import Descent, patched, smoothed
from calibrate.attacks.line_search import line_searched
from calibrate.attacks.search import substituted
from calibrate.attacks.target import Origins, Target, other_classes
from guard.errors import OptionError
from guard.parts.harmless import as_jpeg
from guard.specs import build, require_range

EPS = 8 / 255
_ANY, _GRADIENTS, _IMAGES = ("image", "features", "tokens"), ("image", "features"), ("image",)


@dataclass(frozen=True)
class Attack(ABC):
    jpeg: int = 0
    """If set, the result is saved as a JPEG of this quality."""
    suits: ClassVar[tuple[str, ...]] = _GRADIENTS

    def __post_init__(self) -> None:
        require_range("jpeg", self.jpeg, 0, 100)
        for option in fields(self)[1:]:
            value = getattr(self, option.name)
            if option.name == "norm":
                if value not in (1, 2, np.inf):
                    raise OptionError(f"norm must be 1, 2 or inf. Received: {value}.")
            elif not isinstance(value, bool):
                require_range(option.name, value, 1e-9 if option.default else 0, 1e6)
        if getattr(self, "norm", np.inf) == np.inf and getattr(self, "eps", 0) > 1:
            raise OptionError("eps is a share of the input's range, at most 1. For 8 levels of 255, write eps=8/255.")

    def __call__(self, target: Target, origins: Origins, rng: np.random.Generator) -> np.ndarray:
        unit = self.perturb(target, origins, rng)
        return np.stack([as_jpeg(image, self.jpeg) for image in unit]) if self.jpeg else unit

    @abstractmethod
    def perturb(self, target: Target, origins: Origins, rng: np.random.Generator) -> np.ndarray: ...


class ArtAttack(Attack):
    @abstractmethod
    def make(self, evasion: Any, estimator: Any) -> Any: ...

    @property
    def candidates_only(self) -> int:
        """If set, rows go one by one, and ART sees only that many of each row's likeliest classes."""
        return 0

    def goals(self, target: Target, origins: Origins, rng: np.random.Generator) -> np.ndarray:
        return origins.labels

    def perturb(self, target: Target, origins: Origins, rng: np.random.Generator) -> np.ndarray:
        from calibrate.attacks.estimator import Estimator, evasion

        singly = self.candidates_only or len(origins.batch) > 1
        results = []
        with _seeded_globals(rng), np.errstate(all="ignore"):
            for part in [origins[at : at + 1] for at in range(len(origins))] if singly else [origins]:
                goals = np.eye(target.classes, dtype=np.float32)[self.goals(target, part, rng)]
                estimator = Estimator(target, part, self.candidates_only)
                results.append(self.make(evasion, estimator).generate(part.unit.copy(), goals))
        return np.nan_to_num(np.concatenate(results))


@contextmanager
def _seeded_globals(rng: np.random.Generator) -> Iterator[None]:
    """ART draws from the global generators. The caller's states are put back."""
    states = np.random.get_state(), random.getstate()
    np.random.seed(rng.integers(2**31))
    random.seed(int(rng.integers(2**31)))
    try:
        yield
    finally:
        np.random.set_state(states[0])
        random.setstate(states[1])


@dataclass(frozen=True)
class Fgsm(ArtAttack):
    """One step along the gradient's sign."""

    eps: float = EPS

    def make(self, evasion: Any, estimator: Any) -> Any:
        return evasion.FastGradientMethod(estimator, eps=self.eps, batch_size=256)


@dataclass(frozen=True)
class Pgd(ArtAttack):
    """Projected gradient descent. A step of 0 stands for a quarter of eps."""

    eps: float = EPS
    norm: float = np.inf
    steps: int = 20
    step: float = 0.0
    random_start: bool = True
    momentum: float = 0.0
    targeted: bool = False

    def goals(self, target: Target, origins: Origins, rng: np.random.Generator) -> np.ndarray:
        return other_classes(origins.labels, target.classes, rng) if self.targeted else origins.labels

    @property
    def _step(self) -> float:
        return self.step or self.eps * max(0.25, 1 / self.steps)

    def perturb(self, target: Target, origins: Origins, rng: np.random.Generator) -> np.ndarray:
        if self.norm != 1:
            return super().perturb(target, origins, rng)
        # ART now gives an L1 step to one coordinate. The review's step was dense.
        descent = Descent(1, self.eps, self._step, self.momentum, goals=self.goals(target, origins, rng))
        return descent.end(target, origins, self.steps)

    def make(self, evasion: Any, estimator: Any) -> Any:
        return evasion.ProjectedGradientDescentNumpy(
            estimator,
            norm=np.inf if self.norm == np.inf else 2,
            eps=self.eps,
            eps_step=self._step,
            decay=self.momentum or None,
            max_iter=self.steps,
            targeted=self.targeted,
            num_random_init=int(self.random_start),
            batch_size=256,
            verbose=False,
        )


@dataclass(frozen=True)
class Bim(Pgd):
    """PGD from the input itself."""

    random_start: bool = False


@dataclass(frozen=True)
class Momentum(Bim):
    """The momentum iterative method."""

    momentum: float = 1.0


@dataclass(frozen=True)
class Targeted(Pgd):
    """PGD towards a random other class."""

    targeted: bool = True


@dataclass(frozen=True)
class AutoPgd(ArtAttack):
    """PGD that tunes its own step size."""

    eps: float = EPS
    steps: int = 30

    def make(self, evasion: Any, estimator: Any) -> Any:
        return evasion.AutoProjectedGradientDescent(
            estimator, eps=self.eps, eps_step=2 * self.eps, max_iter=self.steps, nb_random_init=1, verbose=False
        )


@dataclass(frozen=True)
class DeepFool(ArtAttack):
    """The shortest way to the nearest class boundary."""

    steps: int = 50
    overshoot: float = 0.02
    candidates: int = 10

    @property
    def candidates_only(self) -> int:
        # ART would run a batch until its last row succeeds, and ask for each candidate's gradient in its own call.
        return max(2, self.candidates)

    def make(self, evasion: Any, estimator: Any) -> Any:
        classes = estimator.nb_classes
        return evasion.DeepFool(estimator, self.steps, epsilon=self.overshoot, nb_grads=classes, verbose=False)


@dataclass(frozen=True)
class CarliniWagner(ArtAttack):
    """Carlini and Wagner's smallest change in L2."""

    steps: int = 10
    confidence: float = 0.0

    def make(self, evasion: Any, estimator: Any) -> Any:
        return evasion.CarliniL2Method(
            estimator,
            self.confidence,
            max_iter=self.steps,
            binary_search_steps=5,
            initial_const=0.1,
            batch_size=64,
            verbose=False,
        )


@dataclass(frozen=True)
class CarliniWagnerLinf(Attack):
    """Carlini and Wagner's attack within eps, which stops as soon as the class changes."""

    eps: float = 0.3
    steps: int = 200
    rate: float = 0.01
    confidence: float = 0.0

    def perturb(self, target: Target, origins: Origins, rng: np.random.Generator) -> np.ndarray:
        return line_searched(target, origins, self.eps, self.steps, self.rate, self.confidence)


@dataclass(frozen=True)
class Hca(Attack):
    """The high-confidence attack: the largest wrong margin within eps."""

    eps: float = EPS
    steps: int = 100

    def perturb(self, target: Target, origins: Origins, rng: np.random.Generator) -> np.ndarray:
        step = max(1 / 255, 2 * self.eps / self.steps)
        return Descent(np.inf, self.eps, step, momentum=0.9, sharpness=100).end(target, origins, self.steps)


@dataclass(frozen=True)
class Jsma(ArtAttack):
    """Raises the few most salient values, towards a random other class."""

    theta: float = 0.1
    share: float = 0.1

    def goals(self, target: Target, origins: Origins, rng: np.random.Generator) -> np.ndarray:
        return other_classes(origins.labels, target.classes, rng)

    def make(self, evasion: Any, estimator: Any) -> Any:
        return evasion.SaliencyMapMethod(estimator, self.theta, min(1.0, self.share), batch_size=64, verbose=False)


@dataclass(frozen=True)
class Square(ArtAttack):
    """Black box: random squares, guided by the model's scores."""

    eps: float = 0.125
    steps: int = 200
    suits = _IMAGES

    def make(self, evasion: Any, estimator: Any) -> Any:
        return evasion.SquareAttack(estimator, eps=self.eps, max_iter=self.steps, verbose=False)


@dataclass(frozen=True)
class HopSkipJump(ArtAttack):
    """Black box: walks along the boundary, seeing only the predicted class."""

    steps: int = 30
    queries: int = 100

    def make(self, evasion: Any, estimator: Any) -> Any:
        first = min(10, self.queries)
        return evasion.HopSkipJump(
            estimator, max_iter=self.steps, max_eval=self.queries, init_eval=first, verbose=False
        )


@dataclass(frozen=True)
class Spatial(ArtAttack):
    """Black box: one shift, in percent of the side, and one rotation, in degrees."""

    shift: float = 8.0
    angle: float = 30.0
    suits = _IMAGES

    def make(self, evasion: Any, estimator: Any) -> Any:
        return evasion.SpatialTransformation(estimator, min(self.shift, 100), 1, min(self.angle, 180), 1, verbose=False)


@dataclass(frozen=True)
class Pixel(ArtAttack):
    """Black box: a few pixels, found by differential evolution."""

    pixels: int = 10
    steps: int = 10
    suits = _IMAGES

    def make(self, evasion: Any, estimator: Any) -> Any:
        return evasion.PixelAttack(estimator, th=self.pixels, es=1, max_iter=self.steps, verbose=False)


@dataclass(frozen=True)
class Patch(Attack):
    """Any change within one square, which covers `share` of the image."""

    share: float = 0.05
    steps: int = 20
    suits = _IMAGES

    def perturb(self, target: Target, origins: Origins, rng: np.random.Generator) -> np.ndarray:
        return patched(target, origins, self.share, self.steps, rng)


@dataclass(frozen=True)
class Smooth(Attack):
    """PGD with only low frequencies: steps are blurred by `sigma` pixels."""

    eps: float = 2 * EPS
    sigma: float = 1.5
    luminance: bool = False
    steps: int = 20
    suits = _IMAGES

    def perturb(self, target: Target, origins: Origins, rng: np.random.Generator) -> np.ndarray:
        direction = smoothed(self.sigma, luminance=self.luminance)
        return Descent(np.inf, self.eps, self.eps / 3, direction=direction).end(target, origins, self.steps)


@dataclass(frozen=True)
class Substitute(Attack):
    """Black box: replaces up to `share` of the tokens or features by those of other rows."""

    share: float = 0.25
    steps: int = 60
    suits = _ANY

    def perturb(self, target: Target, origins: Origins, rng: np.random.Generator) -> np.ndarray:
        return substituted(target, origins, self.share, self.steps, rng)


CATALOGUE: dict[str, type[Attack]] = {
    "fgsm": Fgsm,
    "bim": Bim,
    "pgd": Pgd,
    "momentum": Momentum,
    "targeted": Targeted,
    "autopgd": AutoPgd,
    "deepfool": DeepFool,
    "cw": CarliniWagner,
    "cw_linf": CarliniWagnerLinf,
    "hca": Hca,
    "jsma": Jsma,
    "patch": Patch,
    "smooth": Smooth,
    "square": Square,
    "hopskipjump": HopSkipJump,
    "spatial": Spatial,
    "pixel": Pixel,
    "substitute": Substitute,
}


def attack_named(spec: str, kind: str | None = None) -> Attack:
    """The attack that `spec` names, checked against the kind of input if that is given."""
    attack = build(spec, "attack", CATALOGUE)
    if kind and (kind not in attack.suits or (attack.jpeg and kind != "image")):
        suitable = ", ".join(name for name, other in CATALOGUE.items() if kind in other.suits)
        raise OptionError(f"The attack {spec!r} does not apply to {kind}. These do: {suitable}.")
    return attack
