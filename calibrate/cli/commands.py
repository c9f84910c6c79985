"""The offline commands. Each reads its arguments, calls the library and prints."""

from importlib.metadata import version as installed_version
from pathlib import Path
from typing import Annotated

import typer

from calibrate.cli import options as o
from calibrate.cli import production, text
from guard.errors import GuardError, OptionError
from guard.files import replacing

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.add_typer(production.app)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(installed_version("keras-guard"))
        raise typer.Exit


@app.callback()
def about(
    version: Annotated[bool, typer.Option("--version", help="Print the version.", callback=_print_version)] = False,
) -> None:
    """Detect and reject adversarial inputs to a Keras model. Start with `guard demo`."""


@app.command()
def demo(keep: Annotated[Path | None, typer.Option(help="A folder in which to keep the demo's files.")] = None) -> None:
    """Train a small model, calibrate, attack it, and watch the guard reject. Offline."""
    from calibrate.demo import run_demo

    run_demo(keep)


@app.command()
def calibrate(
    model: o.Model,
    data: o.Data,
    output: Annotated[Path, typer.Option("--output", "-o", help="The calibration file to write.")],
    detectors: Annotated[str, typer.Option(help="Such as fs,lid:k=20. See `guard detectors`.")] = "fusion",
    fpr: Annotated[float, typer.Option(help="The share of clean inputs that may be rejected.")] = 0.01,
    attacked: o.Attacked = None,
    layers: Annotated[str | None, typer.Option(help="The layers to read. By default, each block's last.")] = None,
    pixels: o.Pixels = None,
    min_detection: Annotated[
        float | None, typer.Option(min=0, max=1, help="Fail, keeping the old file, if any attack is caught less often.")
    ] = None,
    label: o.Label = None,
    output_name: o.OutputName = None,
    imports: o.Imports = None,
    seed: o.Seed = 0,
    json: o.Json = False,
) -> None:
    """Fit the detectors on clean data that the model never trained on, and say what to expect."""
    o.require_writable(output, model, data, attacked)
    with o.chatter_to_stderr():
        from calibrate import pipeline
        from calibrate.data.sources import open_source
        from guard.loading import load_model

        calibration = pipeline.calibrate(
            load_model(model, imports or ()),
            open_source(data, label_column=label),
            detectors=detectors,
            fpr=fpr,
            attacked=attacked and open_source(attacked, label_column=label),
            layers=layers,
            pixels=pixels,
            seed=seed,
            output=output_name,
        )
    rates = {row["name"]: row["rate"] for row in calibration.report["detection"] if row["count"]}
    weakest = min(rates, key=rates.__getitem__, default=None)
    passed = min_detection is None or (weakest is not None and rates[weakest] >= min_detection)
    if passed:
        calibration.save(output)
    summary = {**calibration.summary(), "file": str(output) if passed else None}
    o.print_json(summary) if json else text.calibration(summary)
    if not passed:
        found = f"{weakest} was caught {rates[weakest]:.1%} of the time" if weakest else "no held-out attack succeeded"
        raise GuardError(f"Detection is below --min-detection {min_detection:g}: {found}. {output} was not written.")


@app.command()
def check(
    model: o.Model,
    file: o.File,
    data: o.Data,
    fpr: o.Budget = None,
    label: o.Label = None,
    imports: o.Imports = None,
    json: o.Json = False,
) -> None:
    """Give a verdict for each input."""
    with o.chatter_to_stderr():
        from calibrate.checking import check_source
        from calibrate.data.sources import open_source
        from guard import Guard
        from guard.loading import load_model

        guard = Guard(load_model(model, imports or ()), file, fpr=fpr)
        result = check_source(guard, open_source(data, label_column=label))
    o.print_json(result) if json else text.verdicts(result)


@app.command()
def compare(
    model: o.Model,
    file: o.File,
    data: o.Data,
    reference: Annotated[Path | None, typer.Option(help="The calibration data, to compare in more ways.")] = None,
    label: o.Label = None,
    imports: o.Imports = None,
    seed: o.Seed = 0,
    json: o.Json = False,
) -> None:
    """Test whether a set of inputs, as a whole, differs from the calibration data."""
    with o.chatter_to_stderr():
        from calibrate import comparing
        from calibrate.data.sources import open_source
        from guard.loading import load_model

        found, usual = (path and open_source(path, label_column=label) for path in (data, reference))
        result = comparing.compare(load_model(model, imports or ()), file, found, usual, seed=seed)
    o.print_json(result) if json else text.comparison(result)


@app.command()
def evaluate(
    model: o.Model,
    file: o.File,
    data: o.Data,
    attacks: Annotated[str | None, typer.Option(help="Such as fgsm,pgd:eps=4/255. See `guard attacks`.")] = None,
    attacked: o.Attacked = None,
    surrogate: o.Surrogate = None,
    adaptive: Annotated[bool, typer.Option(help="Add an attacker who has FILE and attacks through it. Slow.")] = False,
    other: Annotated[Path | None, typer.Option(help="Add one who has this other calibration of the model.")] = None,
    html: Annotated[Path | None, typer.Option(help="Also write a self-contained page.")] = None,
    fpr: o.Budget = None,
    limit: Annotated[int, typer.Option(min=1, help="The most inputs that each attack tries.")] = 500,
    label: o.Label = None,
    imports: o.Imports = None,
    seed: o.Seed = 0,
    json: o.Json = False,
) -> None:
    """Measure detection and false alarms. Rows that calibration saw are left out."""
    if html:
        o.require_writable(html, model, file, data, attacked, surrogate, other)
    with o.chatter_to_stderr():
        from calibrate import evaluation
        from calibrate.data.sources import open_source
        from calibrate.page import render_page
        from guard.loading import load_model

        result = evaluation.evaluate(
            load_model(model, imports or ()),
            file,
            open_source(data, label_column=label),
            attacks=attacks,
            attacked=attacked and open_source(attacked, label_column=label),
            surrogate=surrogate and load_model(surrogate, imports or ()),
            adaptive=adaptive,
            other=other,
            fpr=fpr,
            limit=limit,
            seed=seed,
        )
    if html:
        with replacing(html) as page:
            page.write(render_page(result, model.stem).encode())
    o.print_json(result.summary()) if json else text.evaluation(result.summary())


@app.command()
def attack(
    model: o.Model,
    data: o.Data,
    output: Annotated[Path, typer.Option("--output", "-o", help="The .npz file to write.")],
    attack: Annotated[str, typer.Option(help="Such as pgd:eps=4/255. See `guard attacks`.")] = "pgd",
    pixels: o.Pixels = None,
    limit: Annotated[int | None, typer.Option(min=1, help="The most inputs to try. By default, all.")] = None,
    surrogate: o.Surrogate = None,
    rounded: Annotated[bool, typer.Option(help="Keep images 8-bit. Turn it off if callers can send floats.")] = True,
    label: o.Label = None,
    output_name: o.OutputName = None,
    imports: o.Imports = None,
    seed: o.Seed = 0,
    json: o.Json = False,
) -> None:
    """Attack data, and save the attacks that fool the model."""
    o.require_writable(output, model, data, surrogate)
    if output.suffix.lower() != ".npz":
        raise OptionError(f"The output must be an .npz file. Received: {output}.")
    with o.chatter_to_stderr():
        from calibrate.attacks import runner
        from calibrate.data.sources import open_source
        from guard.loading import load_model

        result = runner.attack(
            load_model(model, imports or ()),
            open_source(data, label_column=label),
            attack=attack,
            pixels=pixels,
            limit=limit,
            surrogate=surrogate and load_model(surrogate, imports or ()),
            rounded=rounded,
            output=output_name,
            seed=seed,
        )
    if not len(result.y):
        raise GuardError(f"None of {result.tried} attacks fooled the model, so nothing was written. Try a larger eps.")
    result.save(output)
    summary = {"attack": attack, "file": str(output), **result.summary()}
    o.print_json(summary) if json else text.attacked(summary)


@app.command()
def inspect(
    file: o.File,
    model: Annotated[Path | None, typer.Option(help="Also check that the calibration fits this model.")] = None,
    imports: o.Imports = None,
    json: o.Json = False,
) -> None:
    """Show what a calibration holds."""
    with o.chatter_to_stderr():
        from guard import Calibration
        from guard.loading import load_model

        calibration = Calibration.load(file)
        if model:
            calibration.scorer(load_model(model, imports or ()))
    summary = {**calibration.summary(), "fits_model": True if model else None}
    o.print_json(summary) if json else text.calibration(summary)


@app.command()
def detectors(imports: o.Imports = None, json: o.Json = False) -> None:
    """List the detectors, with their needs, options and cost."""
    with o.chatter_to_stderr():
        from guard.detectors.registry import available
        from guard.loading import import_modules
        from guard.specs import options_of

        import_modules(imports or ())
        rows = [
            {"name": name, "needs": kind.needs, "options": options_of(kind), "cost": kind.cost}
            for name, kind in available().items()
        ]
    o.print_json(rows) if json else text.catalogue(rows)


@app.command()
def attacks() -> None:
    """List the attacks, with their options."""
    from calibrate.attacks.catalogue import CATALOGUE
    from guard.specs import options_of

    text.catalogue(
        [{"name": name, "about": kind.__doc__, "options": options_of(kind)} for name, kind in CATALOGUE.items()]
    )
