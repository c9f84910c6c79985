"""The review's Figures 5 to 8: Grad-CAM (Selvaraju et al., 2017) and guided backpropagation, clean and attacked."""

from typing import Any

import keras
import numpy as np
from keras import ops
from matplotlib.figure import Figure

from benchmarks.review.study import Study
from guard.backend import Tensor, gradient, to_numpy

_COLUMNS = ("input", "last\nconvolution", "Grad-CAM", "overlay", "guided\nbackprop", "guided\nGrad-CAM")
_FAMILIES, _CLEAN = ("FGSM", "PGD-Linf", "CW-Linf", "DF", "JSMA", "SA"), 7


def run(study: Study) -> None:
    if study.name not in ("mnist", "cifar10"):
        return
    # The strongest white- or black-box row of each family, on the image that most of them succeed on.
    sets = {row.family: (row, found.exact) for row, found in study.sets.items() if row.threat != "gray"}
    shown = [sets[family] for family in _FAMILIES if family in sets]
    kept = study.victim.kept[0]
    source = np.bincount(np.concatenate([[0], *(found.source for _, found in shown)])).argmax()
    attacked = [(row.name, x) for row, found in shown for x in found.x[found.source == source]]
    panels = {"Clean": [("", x) for x in kept[-_CLEAN:]], "One image, attacked": [("clean", kept[source]), *attacked]}
    figure = Figure(figsize=(13, 8), layout="constrained")
    for half, (title, images) in zip(figure.subfigures(1, 2, squeeze=False)[0], panels.items(), strict=True):
        half.suptitle(title)
        grid = half.subplots(len(images), len(_COLUMNS), squeeze=False, subplot_kw={"xticks": [], "yticks": []})
        for row, (name, image) in zip(grid, images, strict=True):
            _draw(row, study.victim.model, name, image)
        for axes, heading in zip(grid[0], _COLUMNS, strict=True):
            axes.set_title(heading, fontsize=8)
    study.figures.mkdir(exist_ok=True)
    figure.savefig(study.figures / f"grad-cam-{study.name}.png", dpi=80)


def _draw(row: Any, model: keras.Model, name: str, image: np.ndarray) -> None:
    answer, maps, heat, saliency = explained(model, image)
    heat = to_numpy(ops.image.resize(heat[..., None], image.shape[:2]))
    pictures = (image, maps.mean(axis=2), heat, image, saliency, saliency * heat)
    for axes, picture, colours in zip(row, pictures, ("gray", "viridis", "jet", "gray", "gray", "gray"), strict=True):
        axes.imshow(np.squeeze((picture - picture.min()) / (np.ptp(picture) + 1e-12)), cmap=colours)
    row[3].imshow(heat[..., 0], cmap="jet", alpha=0.4)
    row[0].set_ylabel(f"{name}\nclass {answer}".strip(), fontsize=8)


def explained(model: keras.Model, image: np.ndarray) -> tuple[int, np.ndarray, np.ndarray, np.ndarray]:
    """The answer, the last convolution's maps, their Grad-CAM, and the guided gradient. For a flat Sequential."""
    *body, head = model.layers
    cut = max(at for at, layer in enumerate(body) if isinstance(layer, keras.layers.MaxPool2D))
    x = ops.convert_to_tensor(image[None])
    answer = int(ops.argmax(model(x)[0]))

    def through(layers: list[keras.Layer], x: Tensor, guided: bool = False) -> Tensor:
        for layer in layers:
            x = layer(x)
            relu = isinstance(layer, keras.layers.ReLU) or getattr(layer, "activation", None) is keras.activations.relu
            x = _positive_gradient(x) if guided and relu else x
        return x

    def logit(features: Tensor) -> tuple[Tensor, None]:
        return ops.matmul(features, head.kernel)[:, answer], None

    maps = through(body[:cut], x)
    weights = ops.mean(gradient(lambda maps: logit(through(body[cut:], maps)), maps)[0], axis=(1, 2))
    saliency = gradient(lambda x: logit(through(body, x, guided=True)), x)[0]
    heat = ops.relu(ops.sum(maps[0] * weights[0], axis=2))
    return answer, to_numpy(maps[0]), to_numpy(heat), to_numpy(saliency[0])


@ops.custom_gradient
def _positive_gradient(x: Tensor) -> Any:
    return x * 1, lambda *given, upstream=None: ops.relu(given[0] if upstream is None else upstream)
