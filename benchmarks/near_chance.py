"""Is a weak detector's method or its code at fault? python -m benchmarks.near_chance FOLDER VICTIM

Sound code shows it in two ways: the detector works on weaker PGD, and an independent implementation fails alike.
"""

from pathlib import Path

import typer

from benchmarks.plain import Plain, predict
from benchmarks.results import auroc, record
from benchmarks.victims import EIGHT, Victim

_ATTACKS = {"bim:eps=1/255:steps=4": 200, "pgd:eps=8/255": 300, "deepfool": 120}


def main(folder: Path, name: str, clean: int = 400) -> None:
    victim = Victim(folder, name)
    guard = victim.guard(victim.calibration(EIGHT))
    plain = Plain(victim.model, victim.clean[0][:1000], victim.clean[1][:1000], guard.calibration.anatomy.chosen)
    squeezing, rejection, invariants = plain.fs(), plain.dnr(), plain.nic()
    sets = {"clean": victim.test[0][:clean]}
    sets |= {spec: victim.attacked(spec, limit) for spec, limit in _ATTACKS.items()}
    scores = {}
    for title, x in sets.items():
        answers = predict(victim.model, x)
        independent = {"plain_fs": squeezing(x, answers), "plain_dnr": -rejection(x, answers).max(axis=1)}
        independent["plain_nic"] = -invariants(x, answers)
        scores[title] = {**guard.check(x).scores, **independent, "softmax_doubt": 1 - answers.max(axis=1)}
    usual = scores.pop("clean")
    rows = [
        {"inputs": title, "count": len(sets[title]), **{it: auroc(usual[it], found[it]) for it in usual}}
        for title, found in scores.items()
    ]
    record("near_chance", {"victim": name}, rows)


if __name__ == "__main__":
    typer.run(main)
