"""The HTTP side: checks each request against the server's limits, reads it, and answers it. No text is logged."""

import asyncio
import logging
import socket
import traceback
from typing import Any

import orjson
from aiohttp import HttpVersion11, web
from aiohttp.http import HttpProcessingError

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.failures import is_gpu_failure
from mlx_mlm.inference.forward import NotFiniteError
from mlx_mlm.serving.access import Access
from mlx_mlm.serving.bodies import Body, Refusal
from mlx_mlm.serving.routes import MODEL_PATHS, OPENAI_PATHS, Route, Routes
from mlx_mlm.serving.settings import LimitOptions

log = logging.getLogger(__name__)

FULL_BODIES = 32  # All the requests that wait may together be this many times --max-body-bytes.
READ_SECONDS = 30  # for a client to send its body
WRITE_SECONDS = 10  # for clients to take their answers, once the server is stopping
_JSON = orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_NON_STR_KEYS
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}


class Handler:
    """It uses aiohttp's low-level server, since an application's router and middleware add to every request's cost."""

    def __init__(self, routes: Routes, access: Access, limits: LimitOptions) -> None:
        self._access, self._limits, self._routes = access, limits, routes
        self._posts = routes.posts | {"/": routes.root}
        self._gets = {"/health": lambda: {"status": "ok"}, "/info": routes.info, "/v1/models": routes.openai_models}
        self._gets["/"] = self._gets["/health"]
        self._requests = self._bytes = 0  # that were accepted, and have no answer yet
        self.stopping, self._drained = asyncio.Event(), asyncio.Event()

    async def run(self, listener: socket.socket) -> None:
        """Answer requests until ``stopping`` is set, and then those that were accepted."""
        silent = logging.Logger("aiohttp", logging.CRITICAL)  # It would quote the bytes of a malformed request.
        server = web.Server(
            self._answer, handler_cancellation=True, access_log=None, logger=silent, auto_decompress=False
        )
        runner = web.ServerRunner(server, shutdown_timeout=WRITE_SECONDS)
        await runner.setup()
        try:
            site = web.SockSite(runner, listener, backlog=max(128, self._limits.max_requests))
            await site.start()
            await self.stopping.wait()
            await site.stop()
            if self._requests:
                log.info("Stopping after the requests that were accepted: %d.", self._requests)
                await self._drained.wait()
        finally:
            await runner.cleanup()

    async def _answer(self, request: web.BaseRequest) -> web.Response:
        path, status, headers = request.path, 200, {"Content-Type": "application/json"}
        try:
            if origin := self._access.origin(request.headers):
                headers |= {"Access-Control-Allow-Origin": origin, "Vary": "Origin"}
                if request.method == "OPTIONS":
                    asked = request.headers.get("Access-Control-Request-Headers", "")
                    return web.Response(status=204, headers=headers | {"Access-Control-Allow-Headers": asked})
            content = orjson.dumps(await self._result(request, path), option=_JSON)
        except Exception as error:
            refusal = _refusal(error)
            for_openai = path.startswith(("/v1/", *OPENAI_PATHS))
            status = 400 if for_openai and refusal.status == 422 else refusal.status
            content = orjson.dumps(refusal.body(for_openai=for_openai))
            headers |= _ERROR_HEADERS.get(status, {})
            if status == 405:
                headers["Allow"] = "GET, HEAD" if path in self._gets else "POST"
        return web.Response(status=status, body=content, headers=headers)

    async def _result(self, request: web.BaseRequest, path: str) -> Any:
        if path != "/health":
            self._access.check_key(request.headers)
        if self.stopping.is_set():
            raise Refusal(503, "The server is stopping.")
        if request.method == "POST" and path in self._posts:
            return await self._accepted(request, self._posts[path])
        if request.method in ("GET", "HEAD") and path in self._gets:
            return self._gets[path]()
        if path in self._posts or path in self._gets:
            raise Refusal(405, f"{path} takes {'GET' if path in self._gets else 'POST'}.")
        own = f"This {self._routes.noun} answers POST {', '.join(self._routes.posts)}."
        raise Refusal(424, f"{path} is for another kind of model. {own}") if path in MODEL_PATHS else Refusal(404, own)

    async def _accepted(self, request: web.BaseRequest, route: Route) -> Any:
        """Limits are checked before the body is read. Until then, one of unknown length counts as the largest."""
        limits = self._limits
        size = limits.max_body_bytes if request.content_length is None else request.content_length
        self._check_size(size)
        if self._requests >= limits.max_requests or self._bytes + size > FULL_BODIES * limits.max_body_bytes:
            raise Refusal(429, "The server has as many requests as it can hold. Try again shortly.")
        self._requests += 1
        self._bytes += size
        try:
            data = await self._read(request)
            self._bytes -= size - len(data)
            size = len(data)
            return await route(Body(data, limits))
        finally:
            self._requests -= 1
            self._bytes -= size
            if not self._requests and self.stopping.is_set():
                self._drained.set()

    def _check_size(self, size: int) -> None:
        if size > (most := self._limits.max_body_bytes):
            raise Refusal(413, f"The body has over {most:,} bytes (--max-body-bytes). Send fewer texts at once.")

    async def _read(self, request: web.BaseRequest) -> bytes:
        async def chunks() -> bytes:
            data = bytearray()
            while chunk := await request.content.readany():
                data += chunk
                self._check_size(len(data))
            return bytes(data)

        try:
            if request.content.is_eof():  # It has all arrived, as a small one usually has. A timer costs time.
                return await chunks()
            if request.headers.get("Expect", "").lower() == "100-continue" and request.version == HttpVersion11:
                await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
                request.writer.output_size = 0  # The answer itself has not begun.
            return await asyncio.wait_for(chunks(), READ_SECONDS)
        except asyncio.TimeoutError:
            raise Refusal(408, f"The body did not arrive within {READ_SECONDS} seconds.") from None
        except (web.RequestPayloadError, HttpProcessingError, ConnectionError):
            raise Refusal(400, "The body is cut off or damaged.") from None


def _refusal(error: Exception) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, NotFiniteError) or is_gpu_failure(error.__cause__ or error):
        log.warning("A request failed. %s", error)
        return Refusal(424, str(error))
    if isinstance(error, MlxMlmError):
        return Refusal(422, str(error))
    # Its message may quote a text, so only its type and its place are logged.
    log.error(
        "A request failed with %s, at:\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__))
    )
    return Refusal(500, "The server failed. Its log says where; please report it.")
