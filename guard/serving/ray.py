"""The same service as a Ray Serve application: `serve.run(application("model.keras", "guard.joblib"))`."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from prometheus_client import CollectorRegistry, generate_latest
from ray import serve
from starlette.requests import Request
from starlette.responses import Response

from guard.calibration import Calibration
from guard.loading import import_modules, load_model
from guard.metrics import Metrics
from guard.serving.limits import Limits
from guard.serving.service import Service, require_local
from guard.verdict import Verdict
from guard.wrapper import Guard


@serve.deployment(ray_actor_options={"num_cpus": 0}, max_ongoing_requests=1000)
class Tally:
    """The one owner of the metrics, so that a scrape counts every replica's inputs once."""

    def __init__(self, name: str, detectors: list[str], monitor: bool, fpr: float, upper_bound: float) -> None:
        self._registry = CollectorRegistry()
        self._metrics = Metrics(self._registry, name, detectors, monitor=monitor)
        self._metrics.publish_budget(fpr, upper_bound)

    async def record(self, verdict: Verdict, seconds: float, underscaled: float) -> None:
        self._metrics.record(verdict, seconds)
        self._metrics.underscaled.inc(underscaled)

    async def scrape(self) -> bytes:
        return generate_latest(self._registry)


@serve.deployment(max_ongoing_requests=128)
class Replica:
    def __init__(
        self, tally: Any, model: Path, file: Path, modules: Sequence[str], limits: Limits, options: dict[str, Any]
    ) -> None:
        self._tally, self._local, self._underscaled = tally, CollectorRegistry(), 0.0
        guard = Guard(load_model(model, modules), file, registry=self._local, **options).warmup()
        self._service = Service(guard, limits, self._scrape, on_batch=self._report)

    async def __call__(self, request: Request) -> Response:
        return await self._service.respond(request)

    def _report(self, verdict: Verdict, seconds: float) -> None:
        total = self._local.get_sample_value("guard_underscaled_inputs_total", {"model": self._service.guard.name}) or 0
        self._tally.record.remote(replace(verdict, outputs=None, scores={}), seconds, total - self._underscaled)
        self._underscaled = total

    async def _scrape(self, request: Request) -> bytes:
        require_local(request)
        return await self._tally.scrape.remote()


def application(
    model: str | Path,
    calibration: str | Path,
    *,
    replicas: int = 2,
    cpus: float = 1,
    name: str | None = None,
    fpr: float | None = None,
    mode: str = "reject",
    imports: Sequence[str] = (),
    limits: Limits | None = None,
) -> Any:
    """Both files must exist at the same path on every node. `cpus` is what each replica reserves."""
    import_modules(imports)
    model, file, known = Path(model).resolve(), Path(calibration).resolve(), Calibration.load(calibration)
    name, fpr = name or model.stem, known.fpr if fpr is None else fpr
    tally = Tally.bind(name, known.detector_names, mode == "monitor", fpr, known.decision.interval(fpr)[1])  # type: ignore[attr-defined]
    scaled = Replica.options(num_replicas=replicas, ray_actor_options={"num_cpus": cpus})  # type: ignore[attr-defined]
    return scaled.bind(tally, model, file, imports, limits or Limits(), {"name": name, "fpr": fpr, "mode": mode})
