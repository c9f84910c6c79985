"""The review's Table 7, with each attack's success rate and median size."""

from benchmarks.review.study import Study


def run(study: Study) -> None:
    victim, (x, y) = study.victim, study.victim.test
    accuracy = 100 * victim.right.mean()
    stand_in = victim.remembered("surrogate answers", make=lambda: victim.surrogate.predict(x, verbose=0).argmax(1))
    rows = [
        {"threat": "none", "attack": name, "inputs": "8-bit", "accuracy": found, "tried": len(y)}
        for name, found in (("clean", accuracy), ("clean, surrogate", 100 * (stand_in == y).mean()))
    ]
    for row, found in study.sets.items():
        for inputs, each in (("exact", found.exact), ("8-bit", found.eight_bit)):
            summary = each.summary(victim)
            names = {"threat": row.threat, "attack": row.name, "inputs": inputs}
            rows.append({**names, "accuracy": accuracy * (1 - summary["success"] / 100), **summary, "spec": row.spec})
    study.record("accuracy", rows, "threat", "attack", "inputs")
