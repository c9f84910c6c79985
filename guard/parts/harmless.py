"""What happens to honest images on their way to a model. A guard must not reject them for it."""

import io
from collections.abc import Callable

import numpy as np
from PIL import Image
from scipy.ndimage import gaussian_filter

from guard.inputs import levels_of

Change = Callable[[np.ndarray, float, np.random.Generator], np.ndarray]
"""Changes one image in unit space, at a strength from 0 (slightest) to 1."""


def _through_pillow(image: np.ndarray, edit: Callable[[Image.Image], Image.Image]) -> np.ndarray:
    colours = 1 if image.shape[2] == 1 else 3  # JPEG has no alpha.
    edited = edit(Image.fromarray(levels_of(image[..., 0] if colours == 1 else image[..., :3])))
    return np.concatenate([np.asarray(edited).reshape(*image.shape[:2], -1) / 255, image[..., colours:]], axis=2)


def as_jpeg(image: np.ndarray, quality: int) -> np.ndarray:
    def saved(picture: Image.Image) -> Image.Image:
        buffer = io.BytesIO()
        picture.save(buffer, "JPEG", quality=quality)
        return Image.open(buffer)

    return _through_pillow(image, saved)


def _resized(image: np.ndarray, strength: float, rng: np.random.Generator) -> np.ndarray:
    factor = (1.1 + 0.4 * strength) ** rng.choice([-1, 1])
    method = Image.Resampling(rng.choice([Image.Resampling.BILINEAR, Image.Resampling.BICUBIC]))

    def there_and_back(picture: Image.Image) -> Image.Image:
        size = (round(picture.width * factor), round(picture.height * factor))
        return picture.resize(size, method).resize(picture.size, method)

    return _through_pillow(image, there_and_back)


def _noisy(image: np.ndarray, strength: float, rng: np.random.Generator) -> np.ndarray:
    shape = image.shape if rng.random() < 0.8 else (*image.shape[:2], 1)
    noise = rng.standard_normal(shape) if rng.random() < 0.7 else rng.uniform(-1, 1, shape)
    return image + noise * (0.5 + 3.5 * strength) / 255


CHANGES: dict[str, Change] = {
    "noise": _noisy,
    "jpeg": lambda image, strength, rng: as_jpeg(image, round(98 - 23 * strength)),
    "resize": _resized,
    "blur": lambda image, strength, rng: gaussian_filter(image, (0.3 + 0.4 * strength,) * 2 + (0,)),
    "brightness": lambda image, strength, rng: image * (1 + rng.choice([-0.3, 0.3]) * strength),
}


def changed_at_random(images: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Each image after one change, or now and then two, a little past full strength at most."""
    changes = list(CHANGES.values())
    shares = [0.24, 0.32, 0.12, 0.1, 0.22]
    result = np.empty_like(images)
    for row, image in enumerate(images):
        for pick in rng.choice(len(changes), 1 + (rng.random() < 0.15), replace=False, p=shares):
            image = np.clip(changes[pick](image, 1.15 * rng.random() ** 0.55, rng), 0, 1)
        result[row] = image
    return result
