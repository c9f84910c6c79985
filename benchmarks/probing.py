"""The probing check on real query streams and on clean traffic: python -m benchmarks.probing FOLDER VICTIM"""

import time
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
import typer
from art.attacks.evasion import HopSkipJump, SquareAttack
from art.estimators.classification import BlackBoxClassifierNeuralNetwork

from benchmarks.results import record
from benchmarks.victims import Victim
from guard.serving.probing import ProbeWatch


def main(folder: Path, name: str, attacks: int = 10) -> None:
    victim, watch = Victim(folder, name), ProbeWatch(seed=0)
    x, y = victim.test
    flags: list[bool] = []
    model = tf.function(victim.model, input_signature=[tf.TensorSpec((None, *x.shape[1:]))])

    def levels(images: np.ndarray) -> np.ndarray:
        return np.rint(np.clip(images, 0, 1) * 255).astype(np.uint8)

    def query(images: np.ndarray) -> np.ndarray:
        flags.extend(watch.check(levels(images)))
        return np.log(model(levels(images) / np.float32(255)).numpy() + 1e-30)

    clean, started = levels(x[attacks:]), time.perf_counter()
    rows: list[dict[str, Any]] = [{"traffic": "clean", "queries": len(clean), "flagged": watch.check(clean).mean()}]
    rows[0]["ms_each"] = 1e3 * (time.perf_counter() - started) / len(clean)
    np.random.seed(0)
    box = BlackBoxClassifierNeuralNetwork(query, x.shape[1:], int(y.max()) + 1, False, (0, 1))
    for title, attack in {
        "square": SquareAttack(box, eps=0.3 if name == "mnist" else 8 / 255, max_iter=200, verbose=False),
        "hopskipjump": HopSkipJump(box, max_iter=10, max_eval=100, init_eval=10, verbose=False),
    }.items():
        streams, watch = [], ProbeWatch(seed=0)
        for image in x[:attacks]:
            flags.clear()
            attack.generate(image[None])
            streams.append(np.array(flags))
        first = [stream.argmax() + 1 for stream in streams if stream.any()]
        every = np.concatenate(streams)
        rows.append(
            {
                "traffic": title,
                "queries": len(every),
                "flagged": every.mean(),
                "streams": attacks,
                "noticed": len(first),
                "first_at": np.median(first),
            }
        )
    record("probing", {"victim": name}, rows)


if __name__ == "__main__":
    typer.run(main)
