"""The HTTP routes, and the checks that come before any work."""

import asyncio
import secrets
import time
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from specformer_jax.serve.bodies import Body, ChatBody, CompletionBody
from specformer_jax.serve.engine_thread import EngineThread, Ticket
from specformer_jax.serve.errors import ApiError
from specformer_jax.serve.replies import Reply
from specformer_jax.serve.tokenizing import detokenize, tokenize
from specformer_jax.serve.validation import read_object
from specformer_jax.tokenizer.tokenizer import MAX_CHARACTERS_PER_TOKEN

LEAST_BODY_LIMIT = 2**20
SECONDS_FOR_A_BODY = 30
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


def make_app(thread: EngineThread, api_key: str | None, moves_thinking: bool) -> FastAPI:
    routes, app = _Routes(thread, api_key, moves_thinking), FastAPI(openapi_url=None)
    app.add_route("/v1/chat/completions", routes.chat, ["POST"])
    app.add_route("/v1/completions", routes.completions, ["POST"])
    app.add_route("/tokenize", routes.tokenize, ["POST"])
    app.add_route("/detokenize", routes.detokenize, ["POST"])
    app.add_route("/v1/models", routes.models)
    app.add_route("/v1/models/{name:path}", routes.model)
    app.add_route("/health", routes.health)
    app.add_route("/metrics", routes.metrics)
    app.exception_handler(ApiError)(routes.refuse)
    app.exception_handler(HTTPException)(routes.refuse_route)
    return app


class _Routes:
    def __init__(self, thread: EngineThread, api_key: str | None, moves_thinking: bool) -> None:
        self._thread, self._api_key, self._moves_thinking = thread, api_key, moves_thinking
        self._name = thread.engine.model.name
        self._card = {
            "id": self._name,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "specformer",
            "root": self._name,
            "max_model_len": thread.max_length,
        }
        self._body_limit = max(LEAST_BODY_LIMIT, thread.max_length * MAX_CHARACTERS_PER_TOKEN)
        self._watchers: set[asyncio.Task[None]] = set()  # The loop holds tasks only weakly.

    async def chat(self, request: Request) -> Response:
        return await self._answer(request, ChatBody)

    async def completions(self, request: Request) -> Response:
        return await self._answer(request, CompletionBody)

    async def tokenize(self, request: Request) -> Response:
        values = await self._read_object(request)
        return JSONResponse(await asyncio.to_thread(tokenize, values, self._thread.engine))

    async def detokenize(self, request: Request) -> Response:
        values = await self._read_object(request)
        return JSONResponse(await asyncio.to_thread(detokenize, values, self._thread.engine))

    async def models(self, request: Request) -> Response:
        self._authorize(request)
        return JSONResponse({"object": "list", "data": [self._card]})

    async def model(self, request: Request) -> Response:
        self._authorize(request)
        if request.path_params["name"] != self._name:
            raise ApiError(404, f"This server has only {self._name}.", "model", "model_not_found")
        return JSONResponse(self._card)

    async def health(self, request: Request) -> Response:
        if self._thread.healthy:
            return JSONResponse({"status": "ok"})
        return JSONResponse({"status": "recovering"}, 503)

    async def metrics(self, request: Request) -> Response:
        self._authorize(request)
        text = generate_latest(self._thread.metrics.registry)
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    async def refuse(self, request: Request, error: ApiError) -> Response:
        self._thread.metrics.requests.labels(error.status).inc()
        return JSONResponse(error.body, error.status, _HEADERS.get(error.status))

    async def refuse_route(self, request: Request, error: HTTPException) -> Response:
        message = f"{error.detail}. POST to /v1/chat/completions or /v1/completions."
        return await self.refuse(request, ApiError(error.status_code, message))

    async def _answer(self, request: Request, kind: type[Body]) -> Response:
        arrival, engine = time.monotonic(), self._thread.engine
        # Off the event loop, so that no long prompt or schema holds up other clients' streams.
        body = await asyncio.to_thread(kind.from_values, await self._read_object(request))
        self._thread.check_room(1)
        prepared = await asyncio.to_thread(body.prepare, engine)
        reply = Reply(body, prepared, engine, self._moves_thinking)
        ticket = self._thread.submit(prepared.requests, arrival)
        watcher = asyncio.create_task(self._cancel_on_leaving(request, ticket))
        self._watchers.add(watcher)
        watcher.add_done_callback(self._watchers.discard)
        if body.stream:
            unbuffered = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
            return StreamingResponse(reply.events(ticket), 200, unbuffered, "text/event-stream")
        try:
            return JSONResponse(await reply.whole(ticket))
        except ApiError as error:  # The engine's thread has counted it.
            return JSONResponse(error.body, error.status)

    async def _cancel_on_leaving(self, request: Request, ticket: Ticket) -> None:
        """The server reports a disconnection at the end of a reply too, so this always ends."""
        while (await request.receive())["type"] != "http.disconnect":
            pass
        self._thread.cancel(ticket)

    def _authorize(self, request: Request) -> None:
        if self._api_key is None:
            return
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        is_right = secrets.compare_digest(key.strip().encode(), self._api_key.encode())
        if scheme.lower() != "bearer" or not is_right:
            message = "The API key is wrong or missing. Send it as 'Authorization: Bearer KEY'."
            raise ApiError(401, message, code="invalid_api_key")

    async def _read_object(self, request: Request) -> dict[str, Any]:
        self._authorize(request)
        return await asyncio.to_thread(read_object, await self._read_body(request))

    async def _read_body(self, request: Request) -> bytes:
        self._check_size(int(request.headers.get("content-length", 0)))
        data = bytearray()
        try:
            async with asyncio.timeout(SECONDS_FOR_A_BODY):
                async for piece in request.stream():
                    data += piece
                    self._check_size(len(data))
        except TimeoutError:
            raise ApiError(408, f"The body took over {SECONDS_FOR_A_BODY} seconds.") from None
        except ClientDisconnect:
            raise ApiError(499, "The client has left.") from None
        return bytes(data)

    def _check_size(self, size: int) -> None:
        if size > self._body_limit:
            raise ApiError(413, f"The body is over {self._body_limit:,} bytes. Shorten it.")
