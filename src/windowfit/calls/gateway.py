"""The entry point for adapters: `Gateway` holds what their calls share, and `LiveCall` is the handle on one call."""

import logging
from collections.abc import Callable
from dataclasses import replace
from http import HTTPStatus
from typing import Any, NamedTuple

from windowfit.calls.calibration import CalibrationStore
from windowfit.calls.context import CallContext, CallOptions
from windowfit.calls.cost_ledger import CostLedger
from windowfit.calls.errors import QuotaExceeded, ReplyCut, UpstreamError, describe_connection_error
from windowfit.calls.http import Header, HttpRequest, ResponseHead, Transport, build_json_head
from windowfit.calls.pipeline import OptionsResolver, run_call
from windowfit.calls.quota_store import QuotaStore
from windowfit.calls.record import Record
from windowfit.calls.record_builder import RecordBuilder
from windowfit.calls.response_writer import CallFlow, StreamHead
from windowfit.calls.state_store import LocalStateStore, StateStore
from windowfit.calls.upstream_client import UpstreamClient
from windowfit.errors import DoesNotFit, WindowfitError
from windowfit.fitting.report import Fitted, Report
from windowfit.flow import Flow, read_next_output
from windowfit.formats import DEFAULT_FORMAT, Route, match_route
from windowfit.formats.framing import Framing
from windowfit.formats.json_fields import Json, encode_json

logger = logging.getLogger("windowfit")

type RecordSink = Callable[[Record], object]

# These are process-wide because applications wrap a client for each request, which must not reset what is known.
_PROCESS_CALIBRATION_STORE = CalibrationStore()
_PROCESS_STATE_STORE = LocalStateStore()
_DEFAULT_OPTIONS = CallOptions()
_LARGE_REQUEST_BYTES = 128 * 1024


class Gateway:
    """Starts calls. The first argument receives each call's record, and must not block.

    Without a `StateStore`, conversation state is kept in this process. Without a `QuotaStore`, quotas are an error.
    """

    def __init__(
        self,
        record_sink: RecordSink | None = None,
        state_store: StateStore | None = None,
        quota_store: QuotaStore | None = None,
    ) -> None:
        self._quota_store = quota_store
        self._record_sink = record_sink
        self._state_store = _PROCESS_STATE_STORE if state_store is None else state_store

    def start_call(
        self,
        request: HttpRequest,
        transport: Transport,
        options: CallOptions | OptionsResolver,
        *,
        needs_thread: bool = False,
    ) -> LiveCall:
        """Return the call for `request`. Nothing is parsed or sent until its `read_head` runs.

        With `needs_thread`, an async driver parses and fits it off the event loop even if it is small.
        """
        if isinstance(options, CallOptions):
            initial_options = options
            resolve_options = None
        else:
            initial_options = _DEFAULT_OPTIONS
            resolve_options = options
        route = match_route(request.method, request.target) or Route(None)
        recorder = RecordBuilder(route.api or "")
        recorder.set_caller(initial_options.tenant, initial_options.tags)
        context = CallContext(
            http_request=request,
            route=route,
            options=initial_options,
            budget=initial_options.budget,
            needs_thread=needs_thread or len(request.body) > _LARGE_REQUEST_BYTES,
            upstream=UpstreamClient(transport),
            ledger=CostLedger(self._quota_store),
            recorder=recorder,
            state_store=self._state_store,
            calibration_store=_PROCESS_CALIBRATION_STORE,
        )
        return LiveCall(context, run_call(context, resolve_options), self._record_sink)


class LiveCall:
    """Run `read_head`, then `read` until it returns no bytes if the head has no body, and always `close`."""

    def __init__(self, context: CallContext, call_flow: CallFlow[None], record_sink: RecordSink | None) -> None:
        self.record: Record | None = None
        """None until the call is closed."""
        self._format = context.route.format or DEFAULT_FORMAT
        self._upstream = context.upstream
        self._ledger = context.ledger
        self._recorder = context.recorder
        self._call_flow = call_flow
        self._record_sink = record_sink
        self._framing: Framing | None = None
        self._error: Exception | None = None
        self._has_sent_frame = False
        self._is_response_complete = False

    @property
    def id(self) -> str:
        return self._recorder.call_id

    @property
    def fitted(self) -> Fitted | None:
        """The client's request as it was last sent."""
        return self._recorder.fitted

    @property
    def report(self) -> Report | None:
        return self.fitted.report if self.fitted else None

    def read_head(self) -> Flow[ResponseHead]:
        """Run the call until the head of its response is known, and return that."""
        head: ResponseHead = yield from self._read_output()
        self._recorder.set_status(head.status)
        self._is_response_complete = head.body is not None
        if isinstance(head, StreamHead):
            self._framing = head.framing
            self._upstream.enable_stale_connection_retry()
        return head

    def read(self) -> Flow[bytes]:
        """Return the next chunk of a stream, or `b""` at its end."""
        chunk: bytes | None = yield from self._read_output()
        if not chunk:
            self._is_response_complete = self._is_response_complete or not self._error
            return b""
        self._has_sent_frame = self._has_sent_frame or not chunk.isspace()
        return chunk

    def _read_output(self) -> Flow[Any]:
        try:
            return (yield from read_next_output(self._call_flow))
        except Exception as error:
            self._error = error
            raise

    def get_report_headers(self) -> list[Header]:
        """Return the `x-windowfit-*` headers for the head of the response."""
        return self._recorder.build_report_headers()

    def build_error_response(self, error: Exception, *, is_connection_error: bool) -> ResponseHead:
        """Return the response, in the provider's format, for an `error` that `read_head` raised.

        `is_connection_error` is whether the transport reports a failure of its connection with that type of error.
        """
        status, code, message = _describe_error(error, is_connection_error)
        fields = _add_partial_text(self._format.build_error_body(status, code, message), error)
        self._recorder.set_status(status)
        head = build_json_head(status, encode_json(fields))
        if isinstance(error, QuotaExceeded):
            # Without `x-should-retry`, the SDKs of OpenAI and Anthropic retry a spent quota within seconds.
            retry_headers = [
                ("retry-after", str(error.retry_after)),
                ("x-should-retry", str(error.is_transient).lower()),
            ]
            return replace(head, headers=[*head.headers, *retry_headers])
        if status == HTTPStatus.INTERNAL_SERVER_ERROR:  # A retry would fail too, and might be billed again.
            return replace(head, headers=[*head.headers, ("x-should-retry", "false")])
        return head

    def build_error_event(self, error: Exception, *, is_connection_error: bool) -> bytes:
        """Return the last event of the stream for an `error` that `read` raised, or `b""` if its framing is unknown."""
        if not self._framing:
            return b""
        status, code, message = _describe_error(error, is_connection_error)
        event = _add_partial_text(self._format.build_error_event(status, code, message), error)
        frame_terminator = self._framing.keepalive + self._framing.keepalive  # The last frame may be incomplete.
        return frame_terminator + self._framing.encode_error(event, is_first=not self._has_sent_frame)

    def close(self) -> Flow[None]:
        """Write the record, once, and abort every upstream request that is still running."""
        if self.record is None:
            self._call_flow.close()
            self._ledger.abort_open_rounds()
            if isinstance(self._error, QuotaExceeded) and self._ledger.quota_limiter:
                self._ledger.quota_limiter.count_refusal(self._error)
            self.record = self._recorder.build_record(self._ledger, self._error, self._is_response_complete)
            self._error = None  # Its traceback refers to this call, and so would keep the prompt alive.
            try:
                if self._record_sink:
                    self._record_sink(self.record)
            except Exception as error:
                logger.warning("The record of call %s is lost: %s", self.id, type(error).__name__)
        yield from self._upstream.close_responses()


class _ErrorDescription(NamedTuple):
    status: int
    code: str
    message: str


def _describe_error(error: Exception, is_connection_error: bool) -> _ErrorDescription:
    """Return how `error` is reported to the client. The SDKs retry after a 502, and not after a 400 or a 422."""
    if isinstance(error, ReplyCut):
        return _ErrorDescription(422, "reply_cut", str(error))
    if isinstance(error, UpstreamError):
        return _ErrorDescription(502, "upstream_error", str(error))
    if isinstance(error, QuotaExceeded):
        return _ErrorDescription(error.status, error.code, str(error))
    if isinstance(error, DoesNotFit):
        return _ErrorDescription(400, "context_length_exceeded", str(error))
    if isinstance(error, WindowfitError):
        return _ErrorDescription(400, "invalid_request", str(error))
    if is_connection_error:
        return _ErrorDescription(502, "upstream_error", describe_connection_error(error))
    # The text of an unexpected error may quote the prompt.
    message = f"windowfit failed with an internal error ({type(error).__name__}). The proxy's log has the traceback."
    return _ErrorDescription(500, "internal_error", message)


def _add_partial_text(error_fields: Json, error: Exception) -> Json:
    if not isinstance(error, ReplyCut):
        return error_fields
    if not isinstance(error_fields.get("error"), dict):
        return error_fields | {"partial_text": error.text}
    return error_fields | {"error": error_fields["error"] | {"partial_text": error.text}}
