"""Each interface and each detector as a ratio to the bare model: python -m benchmarks.interfaces FOLDER"""

import gc
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import tensorflow as tf
import typer

from benchmarks.callers import over_http, whole_process
from benchmarks.results import record
from benchmarks.review.fits import Fit, fitted
from benchmarks.servers import GUARD, running
from benchmarks.victims import Victim
from calibrate.latency import fastest_bare, mean_seconds
from guard import Calibration
from guard.detectors.registry import BUILT_IN, DEFAULT, available
from guard.export import export
from guard.run import Subject
from guard.specs import options_of

Call = Callable[[np.ndarray], Any]
INTERFACES = ("predict", "check", "export", "HTTP", "guard check")
_AMOUNTS = {"table": (32768, 3), "resnet50": (32, 1), "other": (256, 3)}
"""The fewest inputs and batches behind a figure."""
_MOST_VALUES, _SLICE = 2**24, 64
_BARE_COMMAND = """
import sys, keras, numpy
keras.saving.load_model(sys.argv[1], compile=False).predict(numpy.load(sys.argv[2]), verbose=0)
"""


@dataclass
class Traffic:
    """Batches of one size."""

    victim: Victim
    size: int

    @cached_property
    def batches(self) -> list[np.ndarray]:
        inputs, fewest = _AMOUNTS.get(self.victim.name, _AMOUNTS["other"])
        x, count = self.victim.test[0], int(np.clip(inputs // self.size, fewest, 2048))
        return np.split(np.resize(x, (self.size * count, *x.shape[1:])), count)

    @property
    def at_once(self) -> int:
        """The rows that fit in memory, for a graph that does not divide a batch as a guard does."""
        return self.size if self.batches[0].size <= _MOST_VALUES else min(self.size, _SLICE)

    def sliced(self, call: Call) -> Call:
        step = self.at_once
        return lambda x: [call(x[at : at + step]) for at in range(0, len(x), step)]

    @cached_property
    def _bare(self) -> Call:
        return fastest_bare(self.victim.model, [batch[: self.at_once] for batch in self.batches[:256]])

    def timed(self, call: Call) -> dict[str, float]:
        """In turns with the bare model. Where that must take a batch in slices, one slice stands for all."""
        bare, first = self._bare, slice(self.at_once)
        for batch in self.batches[:256]:  # The first second look at each number of rows is slow.
            call(batch[first])
        seconds = mean_seconds({"call": call, "bare": lambda x: bare(x[first])}, self.batches, warm_up=False)
        bare_seconds = seconds["bare"] * self.size / self.at_once
        return {"ms": 1e3 * seconds["call"], "bare_ms": 1e3 * bare_seconds, "ratio": seconds["call"] / bare_seconds}


def detector_fits(victim: Victim, names: list[str]) -> list[Fit]:
    """Of those among the named detectors that suit the victim."""
    known, kinds = Calibration.load(victim.calibration(DEFAULT)), available()
    subject = Subject(victim.model, known.inputs, known.anatomy)
    names = [name for name in names if kinds[name]().refusal(subject) is None]
    if known.anatomy.classes < len(victim.clean[0]) / 15:
        return fitted(victim, names)
    # Too few images of each class for some detectors. A token fit is as slow in service as a real one.
    x, y = (part[:16] for part in victim.clean)
    shifted = np.concatenate([np.roll(x, shift, axis=2) for shift in range(15)]), np.tile(y, 15)
    specs = [name + ":steps=2" * ("steps" in options_of(kinds[name])) for name in names]
    return fitted(victim, specs, shifted, "_token", pixels=known.inputs.field.pixels)


@contextmanager
def opened(victim: Victim, interface: str, scratch: Path) -> Iterator[Callable[[Traffic], dict[str, float]]]:
    """What measures one interface of the default. Its start-up is recorded on the way."""
    model, path, started = victim.model, victim.calibration(DEFAULT), time.perf_counter()

    def ready(what: str, **more: float) -> None:
        record("start_up", {"victim": victim.name, "what": what}, [{"seconds": time.perf_counter() - started, **more}])

    def command(traffic: Traffic) -> dict[str, float]:
        np.save(data := scratch / "x.npy", traffic.batches[0])
        bare = whole_process(sys.executable, "-c", _BARE_COMMAND, victim.model_path, data)
        found = whole_process(*GUARD, "check", victim.model_path, path, data)
        return {**found, "bare_ms": bare["ms"], "bare_mb": bare["peak_mb"], "ratio": found["ms"] / bare["ms"]}

    if interface == "guard check":
        yield command
    elif interface == "export":
        export(model, path, scratch / "1")
        serve = tf.saved_model.load(str(scratch / "1")).serve
        yield lambda traffic: traffic.timed(traffic.sliced(lambda x: serve(x)["labels"].numpy()))
    elif interface == "HTTP":
        limits = ("--max-batch", 1024, "--max-body-mb", 1024)
        with running(*GUARD, "serve", victim.model_path, path, "--port", "{port}", *limits) as server:
            ready("guard serve", peak_mb=psutil.Process(server.process.pid).memory_info().rss / 2**20)
            yield lambda traffic: traffic.timed(over_http(server.port, victim.name))
    else:
        guard = victim.guard(path, fill=0).warmup()
        ready("Guard().warmup()")
        yield lambda traffic: traffic.timed(getattr(guard, interface))


def measure(victim: Victim, names: list[str], sizes: list[int]) -> None:
    traffics = [Traffic(victim, size) for size in sizes]

    def report(name: str, timing: Callable[[Traffic], dict[str, float]]) -> None:
        for traffic in traffics:
            record("interfaces", {"victim": victim.name, "interface": name, "batch": traffic.size}, [timing(traffic)])

    for interface in [name for name in names if name in INTERFACES]:
        with tempfile.TemporaryDirectory() as scratch, opened(victim, interface, Path(scratch)) as timing:
            report(interface, timing)
    for fit in detector_fits(victim, [name for name in names if name not in INTERFACES]):
        check = victim.guard(fit.path).warmup().check
        report(fit.name, lambda traffic, check=check: traffic.timed(check))  # type: ignore[misc]
        gc.collect()


def main(folder: Path, victims: str = "table,cifar10,resnet50", only: str = "", sizes: str = "1,64,1024") -> None:
    """`only` names interfaces and detectors. Each figure is saved as soon as it is measured."""
    names = only.split(",") if only else [*INTERFACES, *(name for name in BUILT_IN if name != DEFAULT)]
    for name in victims.split(","):
        measure(Victim(folder, name), names, [int(size) for size in sizes.split(",")])


if __name__ == "__main__":
    typer.run(main)
