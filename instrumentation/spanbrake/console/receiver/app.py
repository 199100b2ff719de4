"""The HTTP routes."""

import asyncio
from pathlib import Path
from urllib.parse import parse_qsl

from google.protobuf.json_format import MessageToJson
from google.protobuf.message import Message
from google.protobuf.wrappers_pb2 import StringValue
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect, Request
from starlette.responses import HTMLResponse, JSONResponse, PlainTextResponse, Response
from starlette.routing import Route

from spanbrake import approvals
from spanbrake.console.receiver import pages
from spanbrake.console.receiver.access import Access
from spanbrake.console.receiver.relay import Relay
from spanbrake.console.receiver.wire import JSON, MOST_BYTES, PROTOBUF, Refusal
from spanbrake_exporter.store import Filters, StoreError

_MOST_READING = 4 * MOST_BYTES  # of all the bodies that are being read or wait to be parsed
_MOST_FORM_BYTES = 1 << 20
_READ_SECONDS = 60
_FILTERS = ("environment", "session", "agent", "version", "outcome")
_PAGE_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "frame-ancestors 'none'",  # no other page can steer a click
    "X-Content-Type-Options": "nosniff",
}
_ADVICE = {401: {"WWW-Authenticate": 'Basic realm="spanbrake"'}, 503: {"Retry-After": "1"}}


def build_app(relay: Relay, access: Access, home: Path) -> Starlette:
    routes = _Routes(relay, access, home)
    return Starlette(
        routes=[
            Route("/v1/traces", routes.traces, methods=["POST"]),
            Route("/", routes.report),
            Route("/approvals/{id}", routes.decide, methods=["POST"]),
            Route("/healthz", routes.health),
        ],
        exception_handlers={Refusal: _refused},
    )


class _Routes:
    def __init__(self, relay: Relay, access: Access, home: Path) -> None:
        self._relay, self._access, self._home = relay, access, home
        self._reading = 0
        self._building = asyncio.Lock()  # so that readers cannot crowd out the spans

    async def traces(self, request: Request) -> Response:
        self._access.admit(request)
        # No web page can send either type to another origin without asking first.
        media_type = _media_type(request)
        if media_type not in (PROTOBUF, JSON):
            raise Refusal(415, f"Content-Type must be {PROTOBUF} or {JSON}")
        encoding = request.headers.get("content-encoding", "").strip().lower()
        body = await self._read(request, MOST_BYTES)
        self._reading += len(body)
        try:
            invalid = await run_in_threadpool(self._relay.accept, body, media_type, encoding)
        finally:
            self._reading -= len(body)
        answer = ExportTraceServiceResponse()
        if invalid:
            answer.partial_success.rejected_spans = invalid
            answer.partial_success.error_message = "these spans have no valid trace id and span id"
        return Response(_encode(answer, media_type), media_type=media_type)

    async def report(self, request: Request) -> Response:
        self._access.admit(request)
        if unknown := set(request.query_params) - set(_FILTERS):
            raise Refusal(400, f"{unknown.pop()!r} is no filter; use {', '.join(_FILTERS)}")
        filters = Filters(None, None, *map(request.query_params.get, _FILTERS))
        try:
            async with self._building:
                page = await run_in_threadpool(pages.report, self._home, filters)
        except StoreError as error:
            raise Refusal(503, str(error)) from error
        return HTMLResponse(page, headers=_PAGE_HEADERS)

    async def decide(self, request: Request) -> Response:
        by = self._access.admit_decider(request)
        body = await self._read(request, _MOST_FORM_BYTES)
        form = dict(parse_qsl(body.decode(errors="replace")))
        try:
            receipt = await run_in_threadpool(
                approvals.decide,
                request.path_params["id"],
                form.get("choice", ""),
                by=by or form.get("by"),
                note=form.get("note"),
                home=self._home,
            )
        except approvals.UnknownRequest as error:
            raise Refusal(404, str(error)) from error
        except approvals.StoreError as error:
            raise Refusal(503, str(error)) from error
        except ValueError as error:
            raise Refusal(400, str(error)) from error
        status = 200 if receipt.applied else 409
        return HTMLResponse(pages.notice(str(receipt)), status, _PAGE_HEADERS)

    async def health(self, _: Request) -> Response:
        if not self._relay.alive:
            raise Refusal(503, "spans are no longer being passed on")
        return PlainTextResponse("ok\n")

    async def _read(self, request: Request, limit: int) -> bytes:
        too_large = Refusal(413, f"the body is larger than {limit >> 20} MiB")
        if int(request.headers.get("content-length", 0)) > limit:
            raise too_large
        body = bytearray()
        try:
            async with asyncio.timeout(_READ_SECONDS):
                async for chunk in request.stream():
                    body += chunk
                    self._reading += len(chunk)
                    if len(body) > limit:
                        raise too_large
                    if self._reading > _MOST_READING:
                        raise Refusal(503, "too many requests are being read at once")
        except (TimeoutError, ClientDisconnect) as error:
            raise Refusal(408, "the body did not arrive whole") from error
        finally:
            self._reading -= len(body)
        return bytes(body)


def _media_type(request: Request) -> str:
    return request.headers.get("content-type", "").partition(";")[0].strip().lower()


def _encode(message: Message, media_type: str) -> bytes | str:
    return MessageToJson(message) if media_type == JSON else message.SerializeToString()


async def _refused(request: Request, error: Exception) -> Response:
    assert isinstance(error, Refusal)
    status, reason = error.status, str(error)
    headers = {**_PAGE_HEADERS, **_ADVICE.get(status, {})}
    media_type = _media_type(request)
    if media_type == JSON:
        return JSONResponse({"message": reason}, status, headers)
    if media_type == PROTOBUF:
        # OTLP asks for a google.rpc.Status, whose message is a string in field 2 rather than 1.
        body = b"\x12" + StringValue(value=reason).SerializeToString()[1:]
        return Response(body, status, headers, PROTOBUF)
    return PlainTextResponse(reason + "\n", status, headers)
