"""Run a named attack over data, and keep what still fools the model as it would arrive."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from calibrate.attacks.catalogue import attack_named
from calibrate.attacks.target import Origins, Target
from calibrate.data.dataset import Dataset
from calibrate.data.sources import Labelled
from calibrate.examples import attackable
from calibrate.intake import take_in
from calibrate.progress import Progress
from calibrate.survey import probe_rows, survey
from guard.backend import concatenate
from guard.calibration import require_model
from guard.errors import GuardError, ModelError, OptionError
from guard.files import PathLike, replacing
from guard.inputs import split_inputs
from guard.run import Subject

_BATCH = 32
Perturb = Callable[[Target, Origins, np.random.Generator], np.ndarray]


@dataclass(frozen=True, eq=False)
class Attacked(Labelled):
    """The attacks that turned a right answer into a wrong one."""

    source: np.ndarray
    """The row of the data that each came from."""
    linf: np.ndarray
    l2: np.ndarray
    """The size of each change, in unit space."""
    tried: int
    input_names: list[str] | None = None

    def save(self, path: PathLike) -> None:
        """An .npz that every command reads as data."""
        named = dict(zip(self.input_names or ["x"], split_inputs(self.x, self.input_names), strict=True))
        with replacing(path) as file:
            np.savez(file, **named, y=self.y, source=self.source)

    def summary(self) -> dict[str, Any]:
        sizes = {name: float(np.median(getattr(self, name))) if len(self.y) else None for name in ("linf", "l2")}
        return {"tried": self.tried, "successful": len(self.y), **sizes}


def attack(
    model: keras.Model,
    x: Any,
    y: Any = None,
    attack: str = "pgd",
    *,
    pixels: str | None = None,
    limit: int | None = None,
    surrogate: keras.Model | None = None,
    rounded: bool = True,
    output: str | None = None,
    seed: int = 0,
    verbose: bool = True,
) -> Attacked:
    """Attack the inputs that the model gets right, or `limit` of them chosen at random.

    Args:
        surrogate: Another model of the same inputs and classes, on which to craft the attacks: the gray-box case.
        rounded: Whether images stay 8-bit. Turn it off if your service takes floats from its callers.
    """
    attack_named(attack)
    progress, rng = Progress(verbose), np.random.default_rng(seed)
    subject, data, _ = take_in(model, x, y, progress, pixels=pixels, output=output)
    rows = at_most(np.arange(len(data)), limit, rng)
    perturb: Perturb = attack_named(attack, subject.inputs.field.kind)
    if surrogate is not None:
        perturb = transferred(perturb, surrogate_target(surrogate, subject, data, output))
    pieces = list(run_attack(Target(subject), data, rows, attack, rng, progress, perturb, rounded=rounded))
    flat, labels, source, linf, l2 = concatenate([[it.x, it.y, it.source, it.linf, it.l2] for it in pieces])
    tried = sum(piece.tried for piece in pieces)
    return Attacked(subject.inputs.pack(flat), labels, source, linf, l2, tried, subject.inputs.keys)


def surrogate_target(surrogate: keras.Model, victim: Subject, data: Dataset, output: str | None = None) -> Target:
    """The attacker's own model, fed exactly as the victim is."""
    require_model(surrogate)
    probe = data.valid(np.resize(np.arange(len(data)), probe_rows(data.row_size)))
    try:
        anatomy = survey(surrogate, victim.inputs, probe, None, output)
    except GuardError as error:
        raise ModelError(f"The surrogate must take the same inputs as the model. {error}") from error
    if anatomy.classes != victim.anatomy.classes:
        raise ModelError(f"The surrogate has {anatomy.classes} classes, and the model {victim.anatomy.classes}.")
    return Target(Subject(surrogate, victim.inputs, anatomy))


def transferred(perturb: Perturb, surrogate: Target) -> Perturb:
    return lambda _, origins, rng: perturb(surrogate, origins, rng)


def at_most(rows: np.ndarray, limit: int | None, rng: np.random.Generator) -> np.ndarray:
    if limit is not None and limit < 1:
        raise OptionError(f"limit must be at least 1. Received: {limit}.")
    return rows if limit is None or limit >= len(rows) else np.sort(rng.choice(rows, limit, replace=False))


def run_attack(
    target: Target,
    data: Dataset,
    rows: np.ndarray,
    spec: str,
    rng: np.random.Generator,
    progress: Progress,
    perturb: Perturb | None = None,
    *,
    rounded: bool = True,
) -> Iterator[Attacked]:
    """A batch at a time, each `x` a flat list of model inputs. With `perturb`, the spec is only a name."""
    perturb = perturb or attack_named(spec, target.field.kind)
    for chunk in progress.over(data.chunks(rows, _BATCH), f"Attacking with {spec}"):
        origins, sources = attackable(target, data, chunk)
        unit = perturb(target, origins, rng) if len(origins) else origins.unit
        delivered = target.delivered(origins, unit, rounded=rounded)
        fooled = target.fooled(origins, delivered)
        change = np.abs(target.field.to_unit(delivered[data.inputs.primary]) - origins.unit)[fooled]
        axes = tuple(range(1, change.ndim))
        sizes = change.max(axes), np.sqrt((change**2).sum(axes))
        yield Attacked(
            [part[fooled] for part in delivered], origins.labels[fooled], sources[fooled], *sizes, len(origins)
        )
