"""Turns functions into JSON endpoints. They run in a thread, so that a proxy on the same event loop is not blocked."""

import asyncio
import json
import threading
from collections.abc import Callable
from http import HTTPStatus
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler
from pydantic import BaseModel, ConfigDict, ValidationError

from windowfit.cache import MEGABYTE
from windowfit.errors import InvalidInput, WindowfitError
from windowfit.insight import to_json
from windowfit.store import StoreError

_MAX_BODY_BYTES = 64 * MEGABYTE
_PROGRESS_INTERVAL_SECONDS = 0.2


class Form(BaseModel):
    """The input of an endpoint. Undeclared fields are rejected."""

    model_config = ConfigDict(extra="forbid", frozen=True)


def create_json_handler[F: Form](form_class: type[F], compute_result: Callable[[F], Any]) -> Handler:
    """Return a handler that parses a POST body or GET query as `form_class`, and sends `compute_result` as JSON."""

    def build_response_text(body_or_query: bytes | dict[str, str]) -> str:
        return to_json(compute_result(parse_form(form_class, body_or_query)))

    async def handle_request(request: web.Request) -> web.Response:
        body_or_query = await _read_body(request) if request.method == "POST" else dict(request.query)
        return web.json_response(text=await asyncio.to_thread(build_response_text, body_or_query))

    return handle_request


class _Cancelled(Exception):
    """The client disconnected."""


class _Progress:
    """Passes counts from a thread to its handler, and cancellation from the handler to the thread."""

    def __init__(self) -> None:
        self.counts: tuple[int, int] | None = None
        self.cancel_event = threading.Event()

    def report_counts(self, completed_count: int, total_count: int) -> None:
        if self.cancel_event.is_set():
            raise _Cancelled
        self.counts = completed_count, total_count


def create_progress_handler[F: Form](
    form_class: type[F], compute_result: Callable[[F, Callable[[int, int], None]], Any]
) -> Handler:
    """Return a handler for a slow POST. It sends JSON Lines: any number of `progress`, then a `result` or an `error`.

    `compute_result` takes a callback for its completed and total counts, which raises once the client disconnects.
    An error before the first line has an error status instead.
    """

    async def handle_request(request: web.Request) -> web.StreamResponse:
        body = await _read_body(request)
        progress = _Progress()
        response = web.StreamResponse(headers={"Content-Type": "application/jsonl"})

        def build_last_line() -> str | None:
            try:
                return to_json({"result": compute_result(parse_form(form_class, body), progress.report_counts)})
            except _Cancelled:
                return None

        async def write_line(line: str | None) -> None:
            await response.prepare(request)
            await response.write(f"{line}\n".encode())

        task = asyncio.create_task(asyncio.to_thread(build_last_line))
        try:
            while not task.done():
                await asyncio.wait([task], timeout=_PROGRESS_INTERVAL_SECONDS)
                if progress.counts and not task.done():
                    await write_line(to_json({"progress": progress.counts}))
            await write_line(task.result())
        except WindowfitError as error:
            if not response.prepared:
                raise
            await write_line(to_json({"error": str(error)}))
        except ConnectionError:
            pass
        finally:
            progress.cancel_event.set()
            task.cancel()
        return response

    return handle_request


def parse_form[F: Form](form_class: type[F], body_or_query: bytes | dict[str, str]) -> F:
    """Return a JSON body or query parameters as `form_class`. Raise `InvalidInput` for the first invalid field."""
    fields = _parse_body(body_or_query) if isinstance(body_or_query, bytes) else body_or_query
    try:
        return form_class.model_validate(fields)
    except ValidationError as error:
        first_error = error.errors()[0]
        field_path = ".".join(map(str, first_error["loc"])) or "The body"
        raise InvalidInput(f"{field_path}: {first_error['msg']}.") from None


def _parse_body(body: bytes) -> Any:
    try:
        return json.loads(body)
    except ValueError as error:
        raise InvalidInput(f"The body is not valid JSON ({error}).") from None
    except RecursionError:
        raise InvalidInput("The body is nested too deeply.") from None


@web.middleware
async def convert_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Send a `WindowfitError` as plain text, with status 503 for a store failure and 400 otherwise."""
    try:
        return await handler(request)
    except WindowfitError as error:
        status = HTTPStatus.SERVICE_UNAVAILABLE if isinstance(error, StoreError) else HTTPStatus.BAD_REQUEST
        return web.Response(status=status, text=str(error).encode(errors="replace").decode())


async def _read_body(request: web.Request) -> bytes:
    if request.content_type != "application/json":
        raise web.HTTPUnsupportedMediaType(text="Send the body as application/json.")
    size_error = web.HTTPRequestEntityTooLarge(
        _MAX_BODY_BYTES, 0, text=f"The request body exceeds {_MAX_BODY_BYTES // MEGABYTE} MB. Use the command line."
    )
    if (request.content_length or 0) > _MAX_BODY_BYTES:
        raise size_error
    try:  # Without the clone, a mounted app has the size limit of its parent.
        return await request.clone(client_max_size=_MAX_BODY_BYTES).read()
    except web.HTTPRequestEntityTooLarge:
        raise size_error from None
