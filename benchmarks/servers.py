"""Start a server on a free loopback port, wait until it answers, and stop it again."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx
from prometheus_client.parser import text_string_to_metric_families

GUARD = (sys.executable, "-m", "calibrate.cli")


@dataclass
class Server:
    process: subprocess.Popen[bytes]
    port: int
    log: Path

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    def metric(self, name: str, **labels: str) -> float:
        """The sum of a metric's series that have these labels."""
        families = text_string_to_metric_families(httpx.get(f"{self.url}/metrics", timeout=60).text)
        samples = (sample for family in families for sample in family.samples if sample.name == name)
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def running(*command: Any, ready: str = "/readyz", cwd: Path | None = None, **environment: Any) -> Iterator[Server]:
    """`{port}` in the command stands for the port."""
    port, env = free_port(), os.environ | {name: str(value) for name, value in environment.items()}
    with tempfile.NamedTemporaryFile() as log:
        arguments = [str(part).replace("{port}", str(port)) for part in command]
        server = Server(subprocess.Popen(arguments, stdout=log, stderr=log, cwd=cwd, env=env), port, Path(log.name))
        try:
            deadline = time.monotonic() + 300
            while not _answers(server.url + ready):
                if server.process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"{arguments} did not start:\n{server.log.read_text()[-3000:]}")
                time.sleep(0.2)
            yield server
        finally:
            server.process.terminate()
            try:
                server.process.wait(60)
            finally:
                server.process.kill()


def _answers(url: str) -> bool:
    try:
        return httpx.get(url).status_code == 200
    except httpx.TransportError:
        return False
