"""Run a `Service` under Uvicorn, with reloads and graceful shutdown."""

import asyncio
import gc
import logging
import signal
import socket
from collections.abc import Callable, Sequence
from pathlib import Path

import uvicorn
from prometheus_client import Counter, start_http_server
from starlette.requests import Request
from starlette.types import Receive, Scope, Send

from guard.errors import OptionError
from guard.metrics import exposition
from guard.serving.limits import Limits, Refusal
from guard.serving.probing import ProbeWatch
from guard.serving.service import Service, require_local
from guard.wrapper import Guard

logger = logging.getLogger("guard")
_REQUESTS = Counter("guard_http_requests", "Predict requests, by status code.", ["model", "code"])
_RELOADS = Counter("guard_reloads", "Reloads of the model and calibration, by result.", ["model", "result"])
_WATCH_SECONDS = 2
_SHUTDOWN_SECONDS = 60


def serve(
    load: Callable[[], Guard],
    *,
    host: str = "127.0.0.1",
    port: int = 8501,
    metrics_port: int | None = None,
    limits: Limits | None = None,
    probes: ProbeWatch | None = None,
    watched: Sequence[Path] = (),
) -> None:
    """Serve until SIGTERM or SIGINT. SIGHUP, or a change in a `watched` file, calls `load` again."""
    try:
        # Bound now, so that a taken port fails at once; Uvicorn listens only after the warm-up.
        listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((host, port))
        if metrics_port is not None:
            start_http_server(metrics_port, host)
    except OSError as error:
        raise OptionError(f"Cannot listen on {host}, port {port}: {error.strerror}.") from error
    stamps = _stamps(watched)
    service = Service(load().warmup(), limits or Limits(), _scrape if metrics_port is None else _moved, probes)
    name = service.guard.name
    for result in ("ok", "failed"):
        _RELOADS.labels(name, result)

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        response = await service.respond(Request(scope, receive))
        if scope["method"] == "POST":
            _REQUESTS.labels(name, response.status_code).inc()
        await response(scope, receive, send)

    async def run() -> None:
        reloader = asyncio.create_task(_reload_on_request(service, load, watched, stamps))
        address = f"[{host}]" if ":" in host else host
        logger.info("Serving http://%s:%d/v1/models/%s:predict", address, listener.getsockname()[1], name)
        await uvicorn.Server(config).serve([listener])
        reloader.cancel()

    config = uvicorn.Config(
        app,
        lifespan="off",
        ws="none",
        log_level="warning",
        server_header=False,
        timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
    )
    gc.freeze()  # Full collections over Keras's many objects would otherwise stall requests.
    # Uvicorn raises the signal again once it has finished, which would turn a clean stop into a kill.
    signal.signal(signal.SIGTERM, lambda *_: None)
    with asyncio.Runner(loop_factory=config.get_loop_factory()) as runner:
        runner.run(run())


async def _scrape(request: Request) -> bytes:
    require_local(request)
    return exposition()


async def _moved(request: Request) -> bytes:
    raise Refusal(404, "Metrics are on their own port.")


def _stamps(paths: Sequence[Path]) -> list[tuple[int, int] | None]:
    def stamp(path: Path) -> tuple[int, int] | None:
        try:
            found = path.stat()
        except OSError:
            return None
        return found.st_mtime_ns, found.st_size

    return [stamp(path) for path in paths]


async def _reload_on_request(
    service: Service, load: Callable[[], Guard], watched: Sequence[Path], loaded: list[tuple[int, int] | None]
) -> None:
    asked = asyncio.Event()
    if hasattr(signal, "SIGHUP"):
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, asked.set)
    while True:
        before = _stamps(watched)
        await asyncio.wait([waiter := asyncio.create_task(asked.wait())], timeout=_WATCH_SECONDS)
        waiter.cancel()
        now = _stamps(watched)
        if not asked.is_set() and (now == loaded or now != before):  # Unchanged, or still being written.
            continue
        asked.clear()
        loaded = now
        try:
            service.guard = await asyncio.to_thread(lambda: load().warmup())
        except Exception as error:
            logger.error("Reload failed; the old guard is still serving. %s", error)
            _RELOADS.labels(service.guard.name, "failed").inc()
            continue
        logger.info("Reloaded the model and its calibration.")
        _RELOADS.labels(service.guard.name, "ok").inc()
        await asyncio.sleep(_WATCH_SECONDS)  # Until requests in progress have let go of the old guard.
        gc.unfreeze()
        gc.collect()
        gc.freeze()
