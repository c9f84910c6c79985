"""The production commands. Each reads its arguments and calls the library."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from calibrate.cli import options as o
from calibrate.cli import text
from guard.errors import OptionError
from guard.serving.limits import Limits

app = typer.Typer()
Folder = Annotated[Path, typer.Option("--output", "-o", help="A new or empty folder.")]
_MB = 2**20


@contextmanager
def _extra(name: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise OptionError(f"This needs {error.name}. Install keras-guard with its {name!r} extra.") from error


@app.command()
def serve(
    model: o.Model,
    file: o.File,
    host: Annotated[
        str, typer.Option(help="There is no authentication: put a gateway before any other host.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535)] = 8501,
    name: Annotated[str | None, typer.Option(help="In URLs and metrics. By default, the model file's stem.")] = None,
    fpr: o.Budget = None,
    mode: Annotated[str, typer.Option(help="reject, or monitor to count but withhold nothing.")] = "reject",
    metrics_port: Annotated[int | None, typer.Option(min=1, max=65535, help="Move /metrics to this port.")] = None,
    watch: Annotated[bool, typer.Option(help="Reload when MODEL or FILE changes. SIGHUP always reloads.")] = False,
    review_folder: Annotated[Path | None, typer.Option(help="Keep rejected inputs here, for `guard check`.")] = None,
    review_mb: Annotated[int, typer.Option(min=1, help="The review folder's size.")] = 100,
    probing: Annotated[bool, typer.Option(help="Refuse images that nearly repeat a recent one.")] = False,
    max_body_mb: Annotated[int, typer.Option(min=1)] = Limits.body_bytes // _MB,
    max_image_pixels: Annotated[int, typer.Option(min=1, help="In one request.")] = Limits.image_pixels,
    max_batch: Annotated[int, typer.Option(min=1, help="Inputs in one request.")] = Limits.batch,
    max_queue: Annotated[int, typer.Option(min=1, help="Inputs waiting for the model.")] = Limits.queue,
    imports: o.Imports = None,
) -> None:
    """Serve a guarded model over TensorFlow Serving's REST protocol."""
    with _extra("serve"):
        from guard.serving import server
    from guard import Guard, backend
    from guard.loading import load_model
    from guard.serving.probing import ProbeWatch, require_images
    from guard.serving.review import ReviewFolder

    if not imports:
        backend.spare_tensorflow()
    name = name or model.stem
    if "/" in name or ":" in name:
        raise OptionError(f"The name {name!r} cannot stand in a URL. Pass --name, without / or :.")
    handler, logger = logging.StreamHandler(), logging.getLogger("guard")
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.INFO)
    review = ReviewFolder(review_folder, review_mb * _MB) if review_folder else None

    def load() -> Guard:
        guard = Guard(load_model(model, imports or ()), file, fpr=fpr, mode=mode, name=name, on_reject=review)
        return require_images(guard) if probing else guard

    server.serve(
        load,
        host=host,
        port=port,
        metrics_port=metrics_port,
        limits=Limits(max_body_mb * _MB, max_image_pixels, max_batch, max_queue),
        probes=ProbeWatch() if probing else None,
        watched=[model, file] if watch else [],
    )


@app.command()
def export(
    model: o.Model,
    file: o.File,
    output: Folder,
    format: Annotated[str, typer.Option(help="saved_model or onnx.")] = "saved_model",
    fpr: o.Budget = None,
    scores: Annotated[bool, typer.Option(help="Add p-values. Clients must never see them.")] = False,
    imports: o.Imports = None,
) -> None:
    """Write the model, detectors and threshold as one graph that needs no Python."""
    from guard import export as exporting
    from guard.loading import load_model

    with _extra("onnx"):
        exporting.export(load_model(model, imports or ()), file, output, format=format, fpr=fpr, scores=scores)
    print(f"Wrote {output}. It holds the calibration, so keep it secret.")


@app.command()
def dashboard(
    output: Folder,
    target: Annotated[list[str] | None, typer.Option(help="A host:port to scrape. By default, 127.0.0.1:8501.")] = None,
    latency: Annotated[float, typer.Option(min=0, help="Alert when the 99th percentile passes this many seconds.")] = 1,
    grafana_url: Annotated[
        str, typer.Option(help="Where alerts link to for their runbooks.")
    ] = "http://localhost:3000",
) -> None:
    """Write a Grafana dashboard, Prometheus configuration, alerts and a Compose file."""
    with _extra("dashboard"):
        from calibrate.dashboard.files import write_dashboard

    write_dashboard(output, target or ["127.0.0.1:8501"], latency, grafana_url)
    print(f"Wrote {output}. Run `docker compose up` there, then open {grafana_url}/d/keras-guard.")


@app.command()
def refresh(
    model: o.Model,
    file: o.File,
    data: o.Data,
    output: Annotated[Path, typer.Option("--output", "-o", help="The calibration to write. It may be FILE.")],
    fpr: o.Budget = None,
    label: o.Label = None,
    imports: o.Imports = None,
    json: o.Json = False,
) -> None:
    """Move the threshold to recent trusted traffic, without refitting."""
    o.require_writable(output, model, data)
    with o.chatter_to_stderr():
        from calibrate import refreshing
        from calibrate.data.sources import open_source
        from guard.loading import load_model

        source = open_source(data, label_column=label)
        calibration = refreshing.refresh(load_model(model, imports or ()), file, source, fpr=fpr)
    calibration.save(output)
    summary = {**calibration.summary(), "file": str(output)}
    o.print_json(summary) if json else text.calibration(summary)
