"""The command. Every stage resumes from the cache, so a killed run loses one attack row or one calibration."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from benchmarks import document
from benchmarks.results import RESULTS
from benchmarks.review import accuracy, causes, costs, deployed, flaws, grad_cam, paper, peers
from benchmarks.review.datasets import ensure_data
from benchmarks.review.rows import DATASETS, THREATS, rows_of
from benchmarks.review.study import PUBLISHED, Study
from benchmarks.review.training import ensure_model
from benchmarks.victims import CACHE, Victim
from guard.detectors.registry import BUILT_IN
from guard.errors import GuardError, unknown

STAGES = ("attacks", "deployed", "paper", "flaws", "causes", "costs", "peers", "grad-cam", "documents")
_QUICK_IMAGES = 16


def main(
    folder: Annotated[Path, typer.Argument(exists=True, file_okay=False, help="Where data and models are, or go.")],
    datasets: Annotated[str, typer.Option(help=f"Some of {', '.join(DATASETS)}.")] = "",
    attacks: Annotated[str, typer.Option(help="Rows, families or threats, such as FGSM(8),DF,gray.")] = "",
    detectors: Annotated[str, typer.Option(help="Names, as `guard detectors` lists them.")] = "",
    stages: Annotated[str, typer.Option(help=f"Some of {', '.join(STAGES)}.")] = "",
    alibi_python: Annotated[Path | None, typer.Option(help="The python of an environment with alibi-detect.")] = None,
    quick: Annotated[bool, typer.Option(help="A trial run, which keeps its cache and results in FOLDER.")] = False,
) -> None:
    """Rebuild the review's experiments. Each option narrows the run."""
    if quick:
        datasets, attacks, detectors = datasets or "mnist", attacks or "FGSM(64),ST", detectors or "lid,fs,dnr,softmax"
        stages = stages or "attacks,deployed,paper,flaws,grad-cam"
    names = {word for name in DATASETS for row in rows_of(name) for word in (row.name, row.family)}
    rows, wanted = _chosen("attack", attacks, [*THREATS, *sorted(names)]), _chosen("detector", detectors, BUILT_IN)
    runs: dict[str, Callable[[Study], None]] = {
        "attacks": accuracy.run,
        "deployed": deployed.run,
        "paper": paper.run,
        "flaws": flaws.run,
        "causes": causes.run,
        "costs": costs.run,
        "peers": partial(peers.run, alibi_python=alibi_python),
        "grad-cam": grad_cam.run,
    }
    steps = _chosen("stage", stages, STAGES) or STAGES
    cache, results = (folder / "cache", folder / "results") if quick else (CACHE, RESULTS)
    figures = results if quick else document.DOCS / "figures"
    for name in _chosen("data set", datasets, DATASETS) or DATASETS:
        ensure_data(folder, name)
        for surrogate in (False, True):
            ensure_model(folder, name, surrogate=surrogate, quick=quick)
        victim = Victim(folder, name, cache)
        study = Study(
            victim, wanted or _usual_detectors(name), results, figures, rows, _QUICK_IMAGES if quick else None
        )
        for stage, run in runs.items():
            if stage in steps and study.rows:
                print(f"{name}: {stage}", flush=True)
                run(study)
    if "documents" in steps and not quick:
        document.main()


def _usual_detectors(dataset: str) -> list[str]:
    if dataset in ("mnist", "cifar10"):
        return list(BUILT_IN)
    # Like the review, Tiny-ImageNet leaves out DNR's 200 machines for each layer.
    return ["fusion", *(name for name in PUBLISHED if (name, dataset) != ("dnr", "tiny-imagenet")), "softmax"]


def _chosen(what: str, text: str, valid: Sequence[str]) -> list[str]:
    spellings = {word.lower(): word for word in valid}
    words = [word.strip().lower() for word in text.split(",") if word.strip()]
    for word in words:
        if word not in spellings:
            raise unknown(what, word, valid)
    return [spellings[word] for word in words]


if __name__ == "__main__":
    try:
        typer.run(main)
    except GuardError as error:
        raise SystemExit(f"Error: {error}") from None
