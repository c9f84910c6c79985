"""The HTTP interface of one guard, from a request to a reply. `server` and `ray` put it on a socket."""

import asyncio
import ipaddress
import logging
import re
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from guard.errors import DataError
from guard.serving import protocol
from guard.serving.batcher import Batcher
from guard.serving.limits import Limits, Refusal
from guard.serving.probing import ProbeWatch
from guard.verdict import Verdict
from guard.wrapper import Guard

logger = logging.getLogger("guard")
_ROUTE = re.compile(r"/v1/models/(?P<name>[^/:]+)(/versions/(?P<version>\d+))?(?P<verb>:predict|/metadata|)")
_MOST_READING = 128
_SMALL_BODY = 2**17  # Parsed on the event loop, which is quicker than handing it to a thread.


class Service:
    """Assign to `guard` to swap it: requests in progress finish on the old one."""

    def __init__(
        self,
        guard: Guard,
        limits: Limits,
        scrape: Callable[[Request], Awaitable[bytes]],
        probes: ProbeWatch | None = None,
        on_batch: Callable[[Verdict, float], object] | None = None,
    ) -> None:
        self.guard, self._limits, self._scrape, self._probes = guard, limits, scrape, probes
        self._batcher = Batcher(limits.queue, on_batch)
        self._readers = ThreadPoolExecutor(2, "guard-read")  # Few, to bound the memory of decoded images.
        self._held_bytes = self._reading = 0

    async def respond(self, request: Request) -> Response:
        try:
            return await self._route(request)
        except Refusal as refusal:
            return _json(refusal.status, {"error": str(refusal)})
        except DataError as error:
            return _json(400, {"error": str(error)[:500]})
        except ClientDisconnect:
            return _json(499, {"error": "The client went away."})
        except Exception:
            logger.exception("A request failed.")
            return _json(500, {"error": "The server failed to answer. Its log has the cause."})

    async def _route(self, request: Request) -> Response:
        path = request.scope["path"].removeprefix(request.scope.get("root_path", ""))
        found = _ROUTE.fullmatch(path)
        if not found and path not in ("/healthz", "/readyz", "/metrics"):
            raise Refusal(404, f"No such path. Send inputs to /v1/models/{self.guard.name}:predict.")
        if found and (found["name"] != self.guard.name or found["version"] not in (None, "1")):
            raise Refusal(404, f"Servable not found. This server has version 1 of {self.guard.name}.")
        methods = ("POST",) if found and found["verb"] == ":predict" else ("GET", "HEAD")
        if request.method not in methods:
            raise Refusal(405, f"Use {methods[0]}.")
        if request.method == "POST":
            return await self._predict(request)
        if found:
            return _json(200, protocol.metadata(self.guard) if found["verb"] else protocol.status())
        if path == "/metrics":
            return Response(await self._scrape(request), media_type=CONTENT_TYPE_LATEST)
        return _json(200, {"status": "ok"})

    async def _predict(self, request: Request) -> Response:
        self._batcher.require_room(1)
        held = 0

        def hold(size: int) -> None:
            nonlocal held
            held, self._held_bytes = held + size, self._held_bytes + size
            if held > size and self._held_bytes > self._limits.held_bytes:
                raise Refusal(503, "The server holds too many large requests. Try again shortly.")

        try:
            body, guard = await self._body(request, hold), self.guard
            query = await self._query(request, body, guard)
            del body
            if (
                self._probes
                and await self._in_thread(self._probes.any_in, guard, query.batch)
                and guard.mode == "reject"
            ):
                raise Refusal(429, "Too many near-identical inputs.")
            verdict = await self._batcher.check(guard, query.batch)
        finally:
            self._held_bytes -= held
        return _json(*protocol.reply(verdict, guard, by_column=query.by_column))

    async def _body(self, request: Request, hold: Callable[[int], None]) -> bytes:
        limit, chunks, size = self._limits.body_bytes, [], 0
        too_large = f"The body is larger than the limit of {limit:,} bytes."
        if int(request.headers.get("content-length", 0)) > limit:
            raise Refusal(413, too_large)
        try:
            async with asyncio.timeout(self._limits.body_seconds):
                async for chunk in request.stream():
                    if (size := size + len(chunk)) > limit:
                        raise Refusal(413, too_large)
                    if chunk:
                        hold(len(chunk))
                        chunks.append(chunk)
        except TimeoutError:
            raise Refusal(408, f"The body did not arrive within {self._limits.body_seconds:g} seconds.") from None
        return b"".join(chunks)

    async def _query(self, request: Request, body: bytes, guard: Guard) -> protocol.Query:
        kind = request.headers.get("content-type", "").partition(";")[0].strip().lower()
        if kind == "multipart/form-data":
            return await self._in_thread(protocol.from_images, await self._uploads(request, body), guard, self._limits)
        if body.startswith(b"\x93NUMPY") or kind == "application/x-npy":
            return protocol.from_npy(body, guard, self._limits)
        if kind.startswith("image/"):
            return await self._in_thread(protocol.from_images, [body], guard, self._limits)
        # Whatever the type: TensorFlow Serving's own examples send JSON with curl's default one.
        if len(body) < _SMALL_BODY and b"b64" not in body and b"\\" not in body:
            return protocol.from_json_body(body, guard, self._limits)
        return await self._in_thread(protocol.from_json_body, body, guard, self._limits)

    async def _uploads(self, request: Request, body: bytes) -> list[bytes]:
        async def stream() -> AsyncIterator[bytes]:
            yield body

        try:
            form = await MultiPartParser(request.headers, stream(), max_files=self._limits.batch).parse()  # type: ignore[arg-type]
        except (MultiPartException, ValueError) as error:
            raise DataError(f"The upload is malformed, or holds too many files: {error}") from None
        files = [await part.read() for _, part in form.multi_items() if isinstance(part, UploadFile)]
        await form.close()
        return files

    async def _in_thread(self, function: Callable[..., Any], *arguments: Any) -> Any:
        if self._reading >= min(self._limits.queue, _MOST_READING):
            raise Refusal(503, "Too many requests are waiting to be decoded. Try again shortly.")
        self._reading += 1
        try:
            return await asyncio.get_running_loop().run_in_executor(self._readers, function, *arguments)
        finally:
            self._reading -= 1


def require_local(request: Request) -> None:
    """Scraping before and after a query would reveal its p-value, which is what a black-box attacker lacks."""
    try:
        local = ipaddress.ip_address(request.client.host if request.client else "").is_loopback
    except ValueError:
        local = False
    if not local or "x-forwarded-for" in request.headers or "forwarded" in request.headers:
        raise Refusal(403, "Metrics are served to this machine only.")


def _json(status: int, content: dict[str, Any]) -> Response:
    headers = {"Retry-After": "1"} if status == 503 else None
    return Response(protocol.encoded(content), status, headers, "application/json")
