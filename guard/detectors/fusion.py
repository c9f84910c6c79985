"""The default detector."""

from dataclasses import dataclass, replace

import numpy as np
from keras import ops

from guard.backend import Tensor, in_chunks
from guard.detectors.base import Cascade, Reference, State
from guard.detectors.registry import register
from guard.parts.agreement import agreement, fit_agreement
from guard.parts.features import flattened, input_rows, layer_rows
from guard.parts.gaussians import fit_components, projected
from guard.parts.heads import Lessons
from guard.parts.looks import choose_look, fall, looked_at
from guard.parts.patches import band_matrix, fit_patch_statistics, patch_statistics
from guard.parts.perceptron import Perceptron
from guard.parts.texture import fit_texture, texture_odds
from guard.run import Run
from guard.specs import require_range

_WIDEST = 1024
_IMAGE_COLUMNS = 29  # The last of the evidence: texture, patches and exposure.
_TRANSFER_SHARE = 0.15
_INPUT = "/input"  # No layer's path starts with a slash.


@register
@dataclass(frozen=True)
class Fusion(Cascade):
    """A small network on several kinds of cheap evidence, with a second look at the most suspicious inputs.

    - Logits: the margin and the top values.
    - Layers: whether each chosen layer supports the answer (`parts.agreement`).
    - Images: a learnt texture score (`parts.texture`) and patch statistics (`parts.patches`).
    - Tables and signals: how the input spreads over the principal components of clean ones, and its roughness.
    - Second look, for images: how far the answer falls on a filtered copy (`parts.looks`).

    Options:
        share: The share of clean inputs that get the second look. 0 gives the one-pass form.
    """

    share: float = 0.2
    name = "fusion"
    head = Perceptron()
    needs = "clean data, attacks"
    cost = "a fifth of a pass, and a few small operations"

    def __post_init__(self) -> None:
        require_range("fusion:share", self.share, 0, 1)

    def prepare(self, reference: Reference) -> State:
        state: State = {"layers": list(reference.subject.anatomy.chosen)}
        if reference.subject.takes_images:
            inputs, pilot, rng = reference.subject.inputs, reference.attacked(), reference.rng
            sources, attacked = (
                np.concatenate([inputs.field.to_levels(some[inputs.primary]) for some in in_chunks(batch)])
                for batch in (pilot.clean, pilot.attacked)
            )
            state["texture"] = fit_texture(reference.unit, sources, attacked, rng)
            state["patches"] = fit_patch_statistics(reference.unit, rng)
            if self.share:
                state["look"] = choose_look(reference)
        return state

    def collect(self, state: State, run: Run) -> dict[str, Tensor]:
        rows = {name: layer_rows(run, name, _WIDEST) for name in state["layers"]}
        if run.subject.inputs.field.kind == "features":
            rows[_INPUT] = input_rows(run, _WIDEST)
        return {**rows, "/logits": run.logits}

    def fit(self, state: State, rows: dict[str, np.ndarray], reference: Reference) -> State:
        logits, read = rows.pop("/logits"), sorted(rows)
        if _INPUT in rows:
            components = fit_components(rows[_INPUT], min(256, len(logits) // 3), reference.rng)
            spreads = np.sqrt(components["variances"] + 1e-6 * components["variances"].max() + 1e-12)
            whitening = {"centre": components["centre"], "axes": components["axes"] / spreads}
            state = {**state, "spectrum": {**whitening, "bands": band_matrix(len(spreads))}}
        return (
            {**state, "agreement": fit_agreement([rows[name] for name in read], logits, reference.rng)}
            if read
            else state
        )

    def evidence(self, state: State, run: Run) -> Tensor:
        return ops.concatenate(list(self.parts(state, run).values()), axis=1)

    def parts(self, state: State, run: Run) -> dict[str, Tensor]:
        """The evidence by kind. Saved heads depend on this order."""
        rows = self.collect(state, run)
        parts = {"logits": _confidence(rows.pop("/logits"))}
        if rows:
            layers = [rows[name] for name in sorted(rows)]
            parts["layers"] = agreement(state["agreement"], layers, run.logits, run.predicted)
        if "texture" in state:
            parts["texture"] = ops.arcsinh(texture_odds(state["texture"], run.unit) / 2)[:, None]
            parts |= {"patches": patch_statistics(state["patches"], run.unit), "exposure": _exposure(run.unit)}
        if "spectrum" in state:
            white = projected(state["spectrum"], rows[_INPUT])
            parts["spectrum"] = ops.log(ops.matmul(white * white, state["spectrum"]["bands"]) + 1e-2)
            parts["exposure"] = _exposure(run.unit)
            if len(run.unit.shape) > 2 and run.subject.inputs.field.shape[0] > 3:
                parts["roughness"] = _roughness(run.unit)
        return parts

    def fit_head(self, state: State, lessons: Lessons) -> State:
        return super().fit_head(state, _with_transfers(lessons) if "texture" in state else lessons)

    def looks_again(self, state: State) -> bool:
        return "look" in state

    def second_evidence(self, state: State, run: Run) -> Tensor:
        return fall(run.logits, run.rerun([looked_at(state["look"], run.unit)])[0], run.predicted)


def _with_transfers(lessons: Lessons) -> Lessons:
    """Attacks made on another model mark the image, yet look ordinary inside this one.

    Calibration has no other model, so it joins the image evidence of clear attacks to the model's view of benign rows.
    """
    texture, hostile = lessons.evidence[:, -_IMAGE_COLUMNS], lessons.hostile
    clear = np.flatnonzero(hostile & (texture > np.quantile(texture[~hostile], 0.99)))
    count = min(len(clear), int(_TRANSFER_SHARE * hostile.sum()))
    hosts, marks = (lessons.rng.choice(rows, count) for rows in (np.flatnonzero(~hostile), clear))
    joined = lessons.of_rows(np.append(np.arange(len(hostile)), hosts))
    joined.evidence[len(hostile) :, -_IMAGE_COLUMNS:] = lessons.evidence[marks, -_IMAGE_COLUMNS:]
    return replace(joined, kinds=np.append(lessons.kinds, lessons.kinds[marks]))


def _confidence(logits: Tensor) -> Tensor:
    top = ops.top_k(logits, min(3, logits.shape[1]))[0]
    lead = top[:, :1] - top[:, 1:2]
    return ops.concatenate([ops.log(lead + 0.05), lead, top, ops.std(logits, axis=1, keepdims=True)], axis=1)


def _exposure(unit: Tensor) -> Tensor:
    """The shares of values at either end of the range, which attacks nudge inwards; the mean; and the spread."""
    values = flattened(unit)
    ends = [ops.mean(ops.relu(1 - 255 * ops.abs(values - end)), axis=1) for end in (0, 1)]
    spread = ops.sqrt(ops.var(values, axis=1) + 1e-8)
    return ops.stack([*(ops.log(share + 0.003) for share in ends), ops.mean(values, axis=1), spread], axis=1)


def _roughness(signal: Tensor) -> Tensor:
    columns = []
    for _ in range(3):
        signal = signal[:, 1:] - signal[:, :-1]
        columns.append(ops.mean(ops.log(ops.abs(flattened(signal)) + 1e-3), axis=1))
    return ops.stack(columns, axis=1)
