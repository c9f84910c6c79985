"""What each part of the default buys, and how it meets kinds of attack that it never saw.

python -m benchmarks.ablation FOLDER VICTIM. The variants share their training attacks and, where they can, their fits.
"""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import typer
from keras import ops, tree

from benchmarks.detection import beyond, rates
from benchmarks.results import RESULTS, record
from benchmarks.review.fits import fitted, verdicts
from benchmarks.review.study import Study
from benchmarks.victims import BUDGET, Victim
from calibrate.latency import mean_seconds, measure_cost
from guard.backend import Tensor
from guard.detectors.base import Cascade, Reference, State
from guard.detectors.fusion import Fusion
from guard.detectors.registry import variant
from guard.parts.heads import Lessons
from guard.parts.perceptron import Network
from guard.run import Run


def _once(owner: object, key: str, make: Callable[[], Any]) -> Any:
    memory = vars(owner).setdefault("shared_by_variants", {})
    return memory[key] if key in memory else memory.setdefault(key, make())


class Variant(Fusion):
    dropped: ClassVar[tuple[str, ...]] = ()
    """Kinds of evidence."""
    unseen: ClassVar[tuple[str, ...]] = ()
    """Families of training attacks. Neither the heads nor the texture network meet them."""
    transfers: ClassVar[bool] = True

    def prepare(self, reference: Reference) -> State:
        state, pilot = _once(reference.subject, "state", lambda: Fusion().prepare(reference)), reference.attacked()
        if not (seen := ~np.isin(pilot.families, self.unseen)).all():
            fewer = replace(reference, attacked=lambda: tree.map_structure(lambda part: part[seen], pilot))
            state = {**state, "texture": Fusion(share=0).prepare(fewer)["texture"]}
        return {key: value for key, value in state.items() if self.share or key != "look"}

    def fit(self, state: State, rows: dict[str, np.ndarray], reference: Reference) -> State:
        return {**state, **_once(reference.subject, "fit", lambda: Fusion().fit({}, rows, reference))}

    def parts(self, state: State, run: Run) -> dict[str, Tensor]:
        found = _once(run, f"parts without {self.unseen}", lambda: Fusion().parts(state, run))
        # Zeros keep the columns in place, and TensorFlow drops the work behind the real ones.
        blank = ops.zeros_like(run.logits[:, :1])
        return {
            name: ops.repeat(blank, part.shape[1], axis=1) if name in self.dropped else part
            for name, part in found.items()
        }

    def second_evidence(self, state: State, run: Run) -> Tensor:
        return _once(run, "second look", lambda: Fusion().second_evidence(state, run))

    def fit_head(self, state: State, lessons: Lessons) -> State:
        lessons = lessons.of_rows(~np.isin(lessons.kinds, self.unseen))
        return (Fusion if self.transfers else Cascade).fit_head(self, state, lessons)


def _variant(name: str, **changes: Any) -> str:
    return variant(Variant, name, **changes).name


ABLATIONS = {
    "the default": _variant("whole"),
    "no texture network": _variant("no_texture", dropped=("texture",)),
    "no patch statistics": _variant("no_patches", dropped=("patches", "exposure")),
    "no layers": _variant("no_layers", dropped=("layers",)),
    "no joined examples": _variant("no_transfers", transfers=False),
    "no outlier score": _variant("no_outliers", head=Network()),
    "no second look": _variant("one_pass") + ":share=0",
    "a second look at everything": _variant("two_passes") + ":share=1",
}
# Training families, and the attacks of that kind: families of the review's rows, or names beyond them.
_KINDS = {
    ("iterated", "long"): ("BIM", "PGD-L1", "PGD-L2", "PGD-Linf", "CW-HCA"),
    ("one-step",): ("FGSM",),
    ("minimal",): ("DF", "CW-Linf"),
    ("sparse",): ("JSMA", "PA"),
    ("boundary",): ("HopSkipJump",),
    ("blocks",): ("SA",),
    ("geometric",): ("ST",),
    ("smooth",): ("smooth",),
    ("patch",): ("patch",),
}
LEFT_OUT = {kind: _variant(f"never_{kind[0].replace('-', '_')}", unseen=kind) for kind in _KINDS}


def main(folder: Path, name: str, timed_inputs: int = 640) -> None:
    victim = Victim(folder, name)
    study, specs = Study(victim, [], RESULTS, RESULTS), [*ABLATIONS.values(), *LEFT_OUT.values()]
    fits = dict(zip(specs, fitted(victim, specs), strict=True))
    sets = [(row.threat, row.family, found.eight_bit.x) for row, found in study.sets.items()]
    sets += [("beyond", spec.partition(":")[0], x) for spec, x in beyond(victim).items()]
    seen = verdicts(victim, [fits[spec] for spec in ABLATIONS.values()], [study.clean, *(x for *_, x in sets)])
    rows, timed = [], victim.test[0][:timed_inputs]
    guards = {title: victim.guard(fits[spec].calibration).warmup().check for title, spec in ABLATIONS.items()}
    costs = {}
    for size, images in ((1, timed[: timed_inputs // 2]), (64, timed)):
        seconds = mean_seconds(guards, np.split(images, len(images) // size))
        whole = measure_cost(victim.guard(fits["whole"].calibration), images, size)["ratio"] / seconds["the default"]
        costs[size] = {title: whole * took for title, took in seconds.items()}
    for title, spec in ABLATIONS.items():
        clean, *attacked = (100 * (each[:, 1] <= BUDGET).mean() for each in seen[fits[spec].name])
        groups = np.array([group for group, *_ in sets])
        means = {group: np.array(attacked)[groups == group].mean() for group in dict.fromkeys(groups)}
        spent = {f"cost, {size}": found[title] for size, found in costs.items()}
        rows.append({"form": title, **means, "false alarms": clean, **spent})
    record("ablation", {"victim": name}, rows)

    rows = []
    for kind, families in _KINDS.items():
        x = np.concatenate([x for group, family, x in sets if group != "gray" and family in families])
        blind = fits[LEFT_OUT[kind]]
        found = verdicts(victim, [fits["whole"], blind], [study.clean, x])
        measured = {"false_alarms": rates(found[blind.name][0][:, 1])["at_5"], **rates(found[blind.name][1][:, 1])}
        rows.append({"left_out": kind[0], "seen": rates(found["whole"][1][:, 1])["at_5"], **measured})
    record("unseen", {"victim": name}, rows)


if __name__ == "__main__":
    typer.run(main)
