"""What a guard costs, against the fastest compiled form of the bare model."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import product
from timeit import timeit
from typing import Any

import keras
import numpy as np
from keras import tree

from guard.backend import bare_forms
from guard.run import apply_model
from guard.wrapper import Guard


def mean_seconds(
    calls: Mapping[str, Callable[[Any], Any]], batches: Sequence[Any], rounds: int = 1, *, warm_up: bool = True
) -> dict[str, float]:
    """Each call's mean time for a batch. They take turns, so that a busy spell slows all alike."""
    totals = dict.fromkeys(calls, 0.0)
    for call in calls.values() if warm_up else ():
        call(batches[0])
    # Small batches go in short runs: a server keeps one set of weights in the processor's cache, not several.
    turn = int(np.clip(2**19 // sum(np.size(part) for part in tree.flatten(batches[0])), 1, 16))

    def take_turn(call: Callable[[Any], Any], start: int) -> None:
        for batch in batches[start : start + turn]:
            call(batch)

    for _, start, (name, call) in product(range(rounds), range(0, len(batches), turn), calls.items()):
        # timeit pauses the garbage collector, whose sweep of freshly traced graphs can outlast the whole measurement.
        totals[name] += timeit(partial(take_turn, call, start), number=1)
    return {name: total / rounds / len(batches) for name, total in totals.items()}


def bare_calls(model: keras.Model, batch: Any) -> dict[str, Callable[[Any], Any]]:
    """The compiled forms of the unguarded model that run on this batch."""
    calls = {}
    for index, form in enumerate(bare_forms(lambda x: apply_model(model, x))):
        with suppress(Exception):  # XLA cannot compile every model.
            form(batch)
            calls[f"bare {index}"] = form
    return calls


def fastest_bare(model: keras.Model, batches: Sequence[Any], rounds: int = 1) -> Callable[[Any], Any]:
    forms = bare_calls(model, batches[0])
    seconds = mean_seconds(forms, batches, rounds)
    return forms[min(seconds, key=seconds.__getitem__)]


def measure_cost(guard: Guard, x: Any, batch_size: int, rounds: int = 1) -> dict[str, float]:
    """The mean time of `guard.check` over batches of x. A median would hide the second look."""
    inputs = guard.calibration.inputs
    flat = [field.admit(part)[0] for field, part in zip(inputs.fields, inputs.flatten(x), strict=True)]
    starts = range(0, len(flat[0]) - batch_size + 1, batch_size)
    batches = [inputs.pack([part[at : at + batch_size] for part in flat]) for at in starts]
    calls = {"guard": guard.warmup(batch_size).check, **bare_calls(guard.model, batches[0])}
    seconds = mean_seconds(calls, batches, rounds)
    guarded, bare = seconds.pop("guard"), float(np.min([*seconds.values(), np.inf]))
    return {
        "batch": batch_size,
        "inputs": len(batches) * batch_size,
        "bare_ms": 1e3 * bare,
        "guarded_ms": 1e3 * guarded,
        "ratio": guarded / bare,
    }
